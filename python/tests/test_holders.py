"""Arguments of any class that hold tensors."""

import copy

import poptile
import pytest
import torch
import torch.nn.functional as F
from capturing import plain
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, HeteroConv, SAGEConv, global_mean_pool


class Node:
    def __init__(self, tensor, scale=2, parent=None):
        self.tensor, self.scale, self.parent, self.children = tensor, scale, parent, []


def tree(scale=2):
    root = Node(torch.randn(3))
    root.children.append(Node(torch.randn(3), scale, root))
    return root


def test_an_object_with_a_cycle():
    def forward(root):
        (child,) = root.children
        return child.tensor * child.scale + child.parent.tensor

    executor = poptile.inferenceModel(plain(forward))
    for root in tree(), tree():
        assert_close(executor(root), forward(root))
    with pytest.raises(poptile.Error, match="compiled for a Node, but got a changed one"):
        executor(tree(scale=3))


def test_a_class_whose_copy_has_other_tensors_is_refused():
    class Stubborn(Node):
        def __setstate__(self, state):
            vars(self).update(state, tensor=torch.zeros(2))

    with pytest.raises(poptile.Error, match=r"faithfully.*registerCustomArgParser"):
        poptile.inferenceModel(plain(lambda node: node.tensor + 1))(Stubborn(torch.ones(2)))


def graph(nodes=6, edges=14):
    edge_index, y = torch.randint(nodes, (2, edges)), torch.randint(3, (nodes,))
    return Data(torch.randn(nodes, 4), edge_index, y=y, name="graph")


def test_what_forward_assigns_reaches_the_callers_object():
    def forward(data):
        data.x, data.total = data.x * 2, data.x.sum()
        return data

    executor = poptile.inferenceModel(plain(forward))
    for data in graph(), graph():
        expected = forward(data.clone()).to_dict()
        for found in executor(data).to_dict(), data.to_dict():
            assert found.keys() == expected.keys()
            assert_close([found["x"], found["total"]], [expected["x"], expected["total"]])


class Network(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(4, 8), layer(8, 3)

    def forward(self, data):
        scores = self.second(self.first(data.x, data.edge_index).relu(), data.edge_index)
        return scores, F.cross_entropy(scores, data.y)


@pytest.mark.parametrize("layer", [SAGEConv, GCNConv])
def test_graph_convolutions_train_as_in_pytorch(layer):
    torch.manual_seed(0)
    model, eager = (first := Network(layer)), copy.deepcopy(first)
    ours, theirs = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, eager))
    executor = poptile.trainingModel(model, optimizer=ours)
    for data in graph(), graph(), graph():
        found, expected = executor(data), eager(data)
        theirs.zero_grad()
        expected[1].backward()
        theirs.step()
        assert_close(found, expected)
    assert_close(model.state_dict(), eager.state_dict())
    with pytest.raises(poptile.Error, match=r"data\.edge_index: compiled for .*\[2, 14\]"):
        executor(graph(edges=15))


def test_a_batch_of_graphs():
    def forward(data):
        return global_mean_pool(data.x, data.batch, data.num_graphs)

    executor = poptile.inferenceModel(plain(forward))
    for sizes in (2, 5), (4, 3):
        data = Batch.from_data_list([graph(nodes) for nodes in sizes])
        assert_close(executor(data), forward(data))


def test_a_graph_with_several_kinds_of_node():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = HeteroConv({("user", "buys", "item"): SAGEConv((4, 2), 3)})

        def forward(self, data):
            return self.layer(data.x_dict, data.edge_index_dict)

    executor = poptile.inferenceModel(model := Model())
    for _ in range(2):
        data = HeteroData(user={"x": torch.randn(5, 4)}, item={"x": torch.randn(6, 2)})
        data["user", "buys", "item"].edge_index = torch.randint(5, (2, 9))
        assert_close(executor(data), model(data))
