"""choose_backend ranks every device and the plain interpreter."""

import pytest

from delegate import GpuBackend, choose_backend
from delegate.kernels.operands import Operands
from delegate.measuring import choice
from delegate.measuring.timing import Timing
from tests.support import small_model

SUSTAINED = {"inference_preference": "sustained_speed"}


@pytest.mark.parametrize("plain_ms", [0.5, 99.0])
def test_the_ranking_names_the_winner(monkeypatch, plain_ms):
    def timings(calls):
        assert all(call()[0].shape == (1, 5, 5, 4) for call in calls)
        return [Timing(ms, 0, 0) for ms in [plain_ms, *range(len(calls) - 1, 0, -1)]]

    monkeypatch.setattr(choice, "time_in_turns", timings)
    ranking = choose_backend(small_model().build())
    assert len(ranking.contenders) == 1 + len(list(choice.each_device(choice.Options())))
    assert not any(each.problem for each in ranking.contenders)
    if plain_ms < 1:
        assert ranking.best_options is None and "no delegate is the fastest" in str(ranking)
    else:
        assert ranking.best_options.backend is GpuBackend.CPU


def test_a_wrong_answer_never_wins(monkeypatch):
    right = Operands.write
    monkeypatch.setattr(Operands, "write", lambda *a: right(*a[:-1], a[-1] * 2))
    plain, *ours = choose_backend(small_model().build()).contenders
    assert plain.options is None and plain.milliseconds > 0
    assert ours and all("CONV_2D" in each.problem and not each.milliseconds for each in ours)
