"""train.channels_last in a script."""

import torch
from script_switches import EAGER, Net, conv_net, switched
from torch import nn


def test_view_drops_channels_last_and_keeps_the_other_switches():
    model = Net(lambda self, x: self.layer(x).view(len(x), -1), nn.Conv2d(3, 4, 3))
    with switched(**EAGER) as results:
        model(torch.randn(2, 3, 5, 5)).sum().backward()
    assert results.amp.acted
    assert (results.channels_last.acted, results.channels_last.dropped) == (False, True)
    assert "view size is not compatible" in results.channels_last.detail


def test_a_decoder_runs_in_channels_last_and_its_output_can_be_viewed():
    model = Net(lambda self, z: self.layer(z.view(-1, 4, 3, 3)), nn.ConvTranspose2d(4, 3, 3))
    with switched(channels_last=True) as results:
        assert model(torch.randn(2, 36)).view(2, -1).shape == (2, 75)
    assert results.channels_last.detail == "Net: 1 of 1 convolutions ran in channels_last"


def test_gradients_of_the_weights_can_be_viewed():
    model = conv_net()
    with switched(channels_last=True) as results:
        gradients = torch.autograd.grad(model(torch.randn(2, 3, 8, 8)).sum(), model.parameters())
    assert results.channels_last.acted
    assert len(torch.cat([one.view(-1) for one in gradients])) == sum(one.numel() for one in model.parameters())


def test_features_that_a_hook_stores_are_as_written():
    model, features = conv_net(), {}
    model[0].register_forward_hook(lambda _, __, output: features.update(first=output))
    with switched(**EAGER) as results:
        model(torch.randn(2, 3, 8, 8))
    assert features["first"].view(2, -1).dtype == torch.float32
    assert "features" in results.channels_last.detail and "features" in results.amp.detail


def test_a_model_that_changes_its_input_in_place_still_does():
    model = Net(lambda self, x: self.layer(x.mul_(2)), nn.Conv2d(3, 4, 3))
    inputs = torch.ones(2, 3, 5, 5)
    with switched(channels_last=True):
        model(inputs)
    assert inputs.unique().tolist() == [2]
