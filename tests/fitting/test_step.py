"""One step by itself: gradient accumulation, and overflows in float16."""

import pytest
import torch

from ddw.distributed.world import World
from ddw.fitting.schedule import Draw
from ddw.fitting.step import Batch, FitModule, Stepper
from ddw.models.model import ModelCard
from ddw.models.registry import new_model
from ddw.physics.wedge import Wedge
from ddw.recipes.registry import recipe_for
from ddw.subtomos.dataset import Imaging, Subtomo
from ddw.subtomos.folder import SubtomoId

NETWORKS = {
    "matched": {"width": 4},
    "paper": {"chans": 2, "num_downsample_layers": 1, "drop_prob": 0.0, "residual": True},
}
each_recipe = pytest.mark.parametrize("recipe", NETWORKS)


def stepper_and_model(recipe, device_batch=5, dtype=torch.float32):
    card = ModelCard(recipe=recipe, network=NETWORKS[recipe], subtomo_size=8)
    torch.manual_seed(0)
    model = new_model(card)
    model.dtype = dtype
    fitted, subtomos = recipe_for(card), batch_of(2).subtomos
    if (measure := fitted.measure(subtomos[0], model)) is not None:
        fitted.calibrate(
            torch.cat([torch.ones(1), measure])[None], [Imaging(Wedge(-60, 60))], model
        )
        fitted.initialize(model, fresh=True)
    module = FitModule(model, fitted, {"lr": 1e-3})
    return Stepper(module, World(), "gloo", device_batch), model


def batch_of(count):
    halves = torch.randn(count, 2, 12, 12, 12, generator=torch.Generator().manual_seed(0))
    subtomos = [Subtomo(pair, None, Imaging(Wedge(-60, 60))) for pair in halves]
    return Batch(subtomos, [Draw(SubtomoId("fitting", n), (n,)) for n in range(count)], count, 1.0)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


@each_recipe
def test_a_batch_in_parts_gives_the_gradient_of_the_whole(recipe):
    def stepped(device_batch):
        (stepper, model), sizes, gradients = stepper_and_model(recipe, device_batch), [], []
        model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        stepper._move_weights = lambda _: gradients.extend(p.grad for p in model.parameters())
        return stepper.step(batch_of(5), 0, 0.0), flat(gradients), sizes

    (loss, gradient, whole), (summed_loss, summed, parts) = stepped(5), stepped(2)
    assert (whole, parts) == ([5], [2, 2, 1])
    assert float(summed_loss) == pytest.approx(float(loss), rel=1e-5)
    assert (summed - gradient).norm() < 1e-4 * gradient.norm()


@each_recipe
def test_a_forward_pass_that_overflows_float16_is_made_in_float32(recipe):
    def stepped(dtype):
        stepper, model = stepper_and_model(recipe, dtype=dtype)
        first = next(module for module in model.modules() if isinstance(module, torch.nn.Conv3d))
        first.weight.data *= 1e6
        before = flat(model.parameters())
        loss = float(stepper.step(batch_of(2), 0, 0.0))
        with torch.no_grad():
            assert model(torch.randn(1, 8, 8, 8)).isfinite().all()  # as in a wedge update
        return loss, flat(model.parameters()) - before

    (loss, change), (exact_loss, _) = stepped(torch.float16), stepped(torch.float32)
    assert loss == exact_loss
    assert change.isfinite().all()
    assert change.any()


@each_recipe
def test_gradients_that_overflow_cost_one_step_and_no_weight(recipe):
    stepper, model = stepper_and_model(recipe, dtype=torch.float16)
    stepper.scaler.load_state_dict(stepper.scaler.state_dict() | {"scale": 2.0})
    before = flat(model.parameters())
    fault = list(model.parameters())[-1].register_hook(lambda gradient: gradient + torch.inf)
    assert stepper.step(batch_of(2), 0, 0.0).isfinite()
    assert torch.equal(flat(model.parameters()), before)
    assert stepper.scaler.get_scale() == 1.0
    fault.remove()
    stepper.step(batch_of(2), 1, 0.0)
    assert flat(model.parameters()).isfinite().all()
    assert not torch.equal(flat(model.parameters()), before)


def test_gradients_that_overflow_at_any_scale_end_the_fit():
    stepper, model = stepper_and_model("matched", dtype=torch.float16)
    stepper.scaler.load_state_dict(stepper.scaler.state_dict() | {"scale": 2.0**-8})
    next(model.parameters()).register_hook(lambda gradient: gradient + torch.inf)
    losses = [stepper.step(batch_of(1), number, 0.0) for number in range(3)]
    assert [bool(loss.isfinite()) for loss in losses] == [True, True, False]
