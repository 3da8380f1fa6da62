"""Fine-tunes BERT-base, which no single chip holds with AdamW, in a pipeline of four.

It downloads the model from Hugging Face, and needs `transformers`.
"""

import poptile
import torch
import transformers

NAME = "google-bert/bert-base-uncased"
SUBJECTS = ["The film", "This book", "Our meal", "The hotel"]
VERDICTS = {"was dreadful.": 0, "was a delight.": 1}

torch.manual_seed(0)
reviews = [(f"{it} {text}", label) for it in SUBJECTS for text, label in VERDICTS.items()]
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
batch = tokenizer([text for text, _ in reviews], padding=True, return_tensors="pt")
labels = torch.tensor([label for _, label in reviews])
model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME).train()

# The compiler chooses the cuts. To choose them yourself, leave out `ipus(4)` and write
#     poptile.BeginBlock(model.bert.encoder.layer[2], ipu_id=1)
# and so on. Four stages need at least seven batches in each update.
options = poptile.Options().ipus(4).outputMode(poptile.OutputMode.All)
options.Training.gradientAccumulation(len(reviews))
training = poptile.trainingModel(model, options, torch.optim.AdamW(model.parameters(), lr=3e-5))

for step in range(5):
    print(f"step {step}: loss {training(**batch, labels=labels).loss.mean():.3f}")

report = training.report()
for stage, chip in zip(report["stages"], report["chips"], strict=True):
    idle = chip["idle_cycles"] / report["cycles"]["total"]
    print(
        f"IPU {stage['ipu']}: {stage['first']} to {stage['last']}, "
        f"{chip['memory']['max_tile_bytes']} bytes on its fullest tile, {idle:.0%} idle"
    )
print(f"{len(reviews) / report['device_seconds']:.0f} reviews a second on the chips")
