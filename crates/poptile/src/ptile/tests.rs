//! That the stored executables hold all that the format can. `tests/library/executables.rs` runs
//! them.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use super::convert::Load;
use super::{format_1, format_2};
use crate::{Executable, Execution, Model, Options, Result, Stage};

thread_local! {
    static LOADED: RefCell<BTreeSet<&'static str>> = RefCell::default();
}

/// Called with each variant that is loaded.
pub(super) fn note(variant: &'static str) {
    LOADED.with_borrow_mut(|loaded| loaded.insert(variant));
}

fn stored_files() -> Vec<Vec<u8>> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored")).unwrap();
    let paths = folder.map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some_and(|end| end == "ptile"));
    paths.map(|path| fs::read(path).unwrap()).collect()
}

fn description(file: &[u8]) -> Value {
    serde_json::Deserializer::from_slice(&file[32..]).into_iter().next().unwrap().unwrap()
}

/// A format gets its stored files when it is released. Until then, this stands in for them.
fn with_the_ops_of_format_2() -> Vec<u8> {
    let text = "ir {
        input %x: f16[4]
        input %s: f8e4m3fn[1]  input %t: f8e4m3fnuz[1]  input %u: f8e5m2[1]  input %v: f8e5m2fnuz[1]
        input %y: u4[1]  input %z: i4[1]
        %a = Rsqrt(%x)  %b = Sigmoid(%a)  %c = Swish(%b)  %d = GeluErf(%c)  %e = GeluTanh(%d)
        %f = ReluGradient(%e, %x)  %g = SigmoidGradient(%f, %x)  %h = TanhGradient(%g, %x)
        %i = SwishGradient(%h, %x)  %j = GeluErfGradient(%i, %x)  %k = GeluTanhGradient(%j, %x)
        %all = AllReduce(%k, replicas=3)  %sum = ReduceSum(%all, axes=[0], keep=false)
        %more = Less(%sum, %sum)
        %last = While(%more, %sum) { input %s: f16[] %again = Less(%s, %s) return %again, %s }
        return %last
    }";
    let three = 3.try_into().unwrap();
    let options = Options::new().io_tiles(32).replicas(three).device_iterations(three);
    Model::from_bytes(text).unwrap().compile(&options).unwrap().to_bytes().unwrap()
}

/// And this, for a model with entries, and for a pipeline whose stages each have two chips.
fn with_the_arrangements_of_format_2() -> [Vec<u8>; 2] {
    let text = "ir {
        input %x: f32[1,2,64]
        parameter %u: f32[1,64,64]  parameter %v: f32[1,64,64]  parameter %w: f32[1,64,64]
        %a = Dot(%x, %u)  %b = Dot(%a, %v)  %c = Exp(%b)  %d = Dot(%c, %w) with [ipu=\"1\"]
        return %d
    }";
    let (model, two) = (Model::from_bytes(text).unwrap(), 2.try_into().unwrap());
    let joined = Model::from_entries(&[("a", &model), ("b", &model)], &Options::new()).unwrap();
    let pipeline =
        Options::new().tensor_parallel(two).device_iterations(two).execution(Execution::Pipelined);
    [joined.compile(&Options::new()), model.compile(&pipeline)]
        .map(|executable| executable.unwrap().to_bytes().unwrap())
}

#[test]
fn every_variant_is_in_a_stored_file() {
    let mut optimizers = BTreeSet::new();
    for file in stored_files() {
        // Python gives each optimizer as that of a group.
        let optimizer = description(&file)["settings"]["training"]["groups"][0][1].clone();
        optimizers.extend(optimizer.as_object().into_iter().flat_map(|x| x.keys().cloned()));
        let newest = Executable::from_bytes(file).unwrap().to_bytes().unwrap();
        Executable::from_bytes(newest).unwrap();
    }
    for file in with_the_arrangements_of_format_2().into_iter().chain([with_the_ops_of_format_2()])
    {
        Executable::from_bytes(file).unwrap();
    }
    let loaded = LOADED.take();
    let variants =
        [format_1::VARIANTS, format_1::ops::VARIANTS, format_2::VARIANTS, format_2::ops::VARIANTS];
    let variants = variants.concat();
    let missing: Vec<_> = variants.iter().filter(|x| !loaded.contains(*x)).collect();
    assert!(missing.is_empty(), "no stored file has {missing:?}");
    assert_eq!(Vec::from_iter(optimizers), ["Adam", "Lamb", "RmsProp", "Sgd"]);
}

#[test]
fn the_types_of_format_1_hold_exactly_what_its_files_do() {
    for old in stored_files().iter().map(|file| description(file)) {
        let typed: format_1::Description = serde_json::from_value(old.clone()).unwrap();
        assert!(serde_json::to_value(typed).unwrap() == old);
    }
}

#[test]
fn the_conversions_lose_nothing() {
    for file in stored_files() {
        let loaded = Executable::from_bytes(file.clone()).unwrap();
        let saved = loaded.to_bytes().unwrap();
        let again = Executable::from_bytes(saved.clone()).unwrap();
        assert!(again.to_bytes().unwrap() == saved);
        assert!(again.stage(Stage::Tiles) == loaded.stage(Stage::Tiles));

        let [mut old, mut new] = [&file, &saved].map(|file| description(file));
        as_format_1(&mut new);
        old["written_by"] = new["written_by"].clone();
        let chips = old["programs"]["system"]["chips"].as_array_mut().unwrap();
        for (ipu, chip) in chips.iter_mut().enumerate() {
            let bodies = new["programs"]["system"]["chips"][ipu]["steps"].take();
            let steps = chip["steps"].take();
            let steps = steps.as_array().unwrap();
            let actions = Vec::from_iter(steps.iter().map(|step| step["action"].clone()));
            assert!(actions == brackets(&bodies, bodies.as_array().unwrap().len() - 1));
            assert!(ipu > 0 || loaded.steps() == steps.len());
        }
        assert!(old == new);
    }
}

/// Takes out what format 2 has added to each type.
fn as_format_1(value: &mut Value) {
    const ADDED: [&str; 13] = [
        "keep_f16",
        "f8_macs_per_cycle",
        "pieces",
        "io_clock_ghz",
        "rung_width",
        "torus_chips",
        "link_sync_cycles",
        "group",
        "io_tiles",
        "input_group",
        "has_synthetic_data",
        "weight_groups",
        "streams_optimizer_state",
    ];
    match value {
        Value::Array(items) => items.iter_mut().for_each(as_format_1),
        Value::Object(group) if group.contains_key("stride") => *value = group["size"].take(),
        Value::Object(fields) => {
            fields.retain(|key, _| !ADDED.contains(&key.as_str()));
            fields.values_mut().for_each(as_format_1);
        }
        _ => {}
    }
}

/// A body of format 2 as the actions of format 1.
fn brackets(bodies: &Value, at: usize) -> Vec<Value> {
    let mut actions = Vec::new();
    for step in bodies[at].as_array().unwrap() {
        let (name, fields) = step["kind"].as_object().unwrap().iter().next().unwrap();
        let (mut fields, mut inner) = (fields.clone(), Vec::new());
        for (key, closer) in [("body", "End"), ("then", "Else"), ("otherwise", "End")] {
            if let Some(body) = fields.as_object_mut().and_then(|fields| fields.remove(key)) {
                inner.extend(brackets(bodies, body.as_u64().unwrap() as usize));
                inner.push(json!(closer));
            }
        }
        actions.push(json!({ name: if name == "When" { &fields["rounds"] } else { &fields } }));
        actions.extend(inner);
    }
    actions
}

type Loaded = Result<Vec<poptile_ipu::Step>>;

#[test]
fn brackets_of_format_1_must_match_and_not_nest_too_deep() {
    let load = |brackets: &str| -> Loaded {
        let step = |bracket| {
            let action = match bracket {
                '(' => json!({ "Repeat": { "count": 1 } }),
                '?' => json!({ "If": { "condition": 0 } }),
                ':' => json!("Else"),
                _ => json!("End"),
            };
            serde_json::from_value(json!({ "action": action, "location": {} })).unwrap()
        };
        let steps: Vec<format_1::Step> = brackets.chars().map(step).collect();
        format_1::nest(&mut steps.into_iter(), 1, 0, None)
    };
    let nested = |depth| "(".repeat(depth) + &")".repeat(depth);
    assert!(load("(?():))").is_ok() && load(&nested(128)).is_ok());
    for (brackets, cause) in [
        ("(", "has no end"),
        ("?:", "has no end"),
        ("())", "closes nothing"),
        ("(:)", "closes nothing"),
        ("?)", "closes nothing"),
        ("?::)", "closes nothing"),
        (&nested(129), "more than 128 deep"),
        (&nested(100_000), "more than 128 deep"),
    ] {
        assert!(load(brackets).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn bodies_of_format_2_must_form_a_tree_that_is_not_too_deep() {
    // Each body is given as the bodies of its loops.
    let load = |bodies: Vec<Vec<usize>>| -> Loaded {
        let step = |body| {
            let step =
                json!({ "kind": { "Repeat": { "count": 1, "body": body } }, "location": {} });
            serde_json::from_value::<format_2::Step>(step).unwrap()
        };
        Vec::from_iter(bodies.into_iter().map(|loops| Vec::from_iter(loops.into_iter().map(step))))
            .load()
    };
    let nested = |depth: usize| (0..=depth).map(|at| Vec::from_iter(at.checked_sub(1))).collect();
    assert!(load(nested(128)).is_ok());
    for (bodies, cause) in [
        (vec![], "missing"),
        (vec![vec![1]], "missing"),
        (vec![vec![0]], "used twice"),
        (vec![vec![], vec![0, 0]], "used twice"),
        (vec![vec![], vec![]], "belongs to no step"),
        (nested(129), "more than 128 deep"),
        (nested(100_000), "more than 128 deep"),
    ] {
        assert!(load(bodies).unwrap_err().to_string().contains(cause), "{cause}");
    }
}
