"""Code written for torch's optimizers, which edits their state by name."""

import pytest
import torch
from helpers import assert_same, parameters, snapshot, train

import headway

LEVELS = {
    "AdamT": ["exp_avg", "exp_avg_sq"],
    "AdamaxT": ["exp_avg", "exp_inf"],
    "RMSpropT": ["square_avg"],
    "AdadeltaT": ["square_avg", "acc_delta"],
}


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("name", LEVELS)
def test_zeroing_the_levels_is_zeroing_everything(name, state_dtype, engine):
    def after_zeroing(is_zeroed):
        optimizer = getattr(headway, name)(
            parameters([(40,)]), engine=engine, state_dtype=state_dtype
        )
        (param,) = train(optimizer)
        for key in filter(is_zeroed, optimizer.state[param].keys() - {"step"}):
            optimizer.state[param][key][::2] = 0
        param.grad *= 1e-3
        optimizer.step()
        return param

    assert_same(after_zeroing(LEVELS[name].__contains__), after_zeroing(lambda key: True))


def test_a_level_that_was_pushed_below_zero_restarts_its_trends(engine):
    def step_from_negative(keeps_trends):
        (param,) = train(optimizer := headway.AdamT(parameters([(40,)]), engine=engine))
        optimizer.state[param]["exp_avg_sq"].neg_()
        for key in "exp_avg_trend", "exp_avg_sq_trend":
            optimizer.state[param][key] *= keeps_trends
        return train(optimizer, 1)

    assert_same(step_from_negative(True), step_from_negative(False))


def test_pruning_only_the_levels_is_refused_with_the_names_to_cover():
    (param,) = train(optimizer := headway.AdamT(parameters([(6,)])))
    param.data, param.grad = param.data[:3], None
    for key in LEVELS["AdamT"]:
        optimizer.state[param][key] = optimizer.state[param][key][:3]
    with pytest.raises(RuntimeError, match=r"code that edits state must cover .*exp_avg_sq_trend"):
        train(optimizer)


def test_8_bit_codes_that_were_cast_to_floats_are_refused():
    (param,) = train(optimizer := headway.AdamT(parameters([(6,)]), state_dtype=torch.int8))
    optimizer.state[param] = {key: x.float() for key, x in optimizer.state[param].items()}
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="cast to floats"):
        train(optimizer)
    assert_same(snapshot(optimizer), before)
