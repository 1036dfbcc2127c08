import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracediff.base.levels import recover_step
from tracediff.base.masks import find_masked
from tracediff.base.metrics import ErrorSums, argmax_matches, energies, measure

shapes = st.lists(st.sampled_from([1, 2, 3, 17, 40]), min_size=1, max_size=3).map(tuple) | st.sampled_from(
    [(1, 3, 300, 300), (70_000, 2), (1, 600, 700)]
)


def noisy_pair(seed, shape, magnitude=1.0, noise=0.1):
    random = np.random.default_rng(seed)
    reference = (random.standard_normal(shape) + random.uniform(-3, 3)) * magnitude
    return np.float32(reference), np.float32(reference + random.standard_normal(shape) * noise * magnitude)


@given(
    st.integers(0, 999), shapes, st.sampled_from([1e-30, 1e-9, 1, 1e9, 1e30]), st.floats(1e-4, 5), st.data()
)
def test_metrics_agree_with_naive_float64(seed, shape, magnitude, noise, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    reference, candidate = noisy_pair(seed, shape, magnitude, noise)
    sums = measure(reference, candidate, axis)
    ours, theirs = np.float64(reference), np.float64(candidate)
    error = theirs - ours
    cosine = np.sum(ours * theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)
    assert sums.cosine == pytest.approx(cosine, rel=1e-4, abs=1e-6)
    assert sums.mae == pytest.approx(np.abs(error).mean(), rel=1e-4, abs=0)
    assert sums.max_abs_error == pytest.approx(np.abs(error).max(), rel=1e-4, abs=0)
    assert sums.snr_db == pytest.approx(10 * np.log10(np.sum(ours**2) / np.sum(error**2)), rel=1e-4, abs=1e-4)
    assert energies(reference, candidate) == pytest.approx(
        (np.sum(ours**2), np.sum(error**2)), rel=1e-4, abs=0
    )
    others = tuple(other for other in range(len(shape)) if other != axis)
    with np.errstate(divide="ignore"):
        channels = 10 * np.log10(np.sum(ours**2, others) / np.sum(error**2, others))
    assert sums.worst_channel()[1] == pytest.approx(channels.min(), abs=1e-3)


def test_long_runs_of_one_value_lose_no_precision():
    for shape in [(2_000_000,), (1, 1, 2_000_000), (1_000_000, 2)]:
        sums = measure(np.full(shape, 0.1, np.float32), np.full(shape, 0.3, np.float32), axis=1)
        assert sums.mae == pytest.approx(0.2, rel=1e-4)
        assert sums.signal == pytest.approx(0.01 * 2_000_000, rel=1e-4)


@given(st.integers(0, 999), st.lists(st.integers(1, 9), min_size=1, max_size=4))
def test_pooling_samples_equals_measuring_them_joined(seed, lengths):
    pairs = [noisy_pair(seed + place, (length, 5)) for place, length in enumerate(lengths)]
    pooled = ErrorSums()
    for pair in pairs:
        pooled += measure(*pair)
    joined = measure(*map(np.concatenate, zip(*pairs, strict=True)))
    assert (pooled.snr_db, pooled.mae, pooled.cosine) == pytest.approx(
        (joined.snr_db, joined.mae, joined.cosine), 1e-4
    )


NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("reference", "candidate", "snr", "cosine", "mae", "non_finite"),
    [
        ([0, 0], [0, 0], 200, 1, 0, 0),
        ([0, 0], [1, 1], -200, 0, 1, 0),
        ([2, 2], [0, 0], 0, 0, 2, 0),
        ([2, 2], [1, 1], 6.0206, 1, 1, 0),
        ([], [], 200, 1, 0, 0),
        ([NAN, INF, -INF, 2], [NAN, INF, -INF, 1], 6.0206, 1, 0.25, 0),
        ([1, 2], [NAN, 1], -200, 1, 1, 1),
        ([INF, 2], [-INF, 1], -200, 1, 1, 1),
        ([-3.4e38, 1], [-3.4e38, 2], 200, 1, 0.5, 0),
        ([-3.4e38, 0], [3.4e38, 0], -6.0206, -1, 3.4e38, 0),
    ],
)
def test_degenerate_tensors(reference, candidate, snr, cosine, mae, non_finite):
    sums = measure(np.float32(reference), np.float32(candidate))
    assert (sums.snr_db, sums.cosine, sums.mae, sums.non_finite) == pytest.approx(
        (snr, cosine, mae, non_finite), 1e-4
    )


def test_integers_do_not_wrap_when_subtracted():
    assert measure(np.uint8([0, 255]), np.uint8([255, 0])).mae == 255


def test_argmax_is_taken_along_the_channels_and_labels_are_compared_as_they_are():
    reference = np.float32([[[1, 0, 0], [0, 1, 1]]])
    assert argmax_matches(reference, np.float32([[[1, 2, 0], [0, 1, 1]]]), axis=1) == (2, 3)
    assert argmax_matches(np.int64([3, 4]), np.int64([3, 5]), axis=-1) == (1, 2)


@given(st.integers(0, 999), st.floats(1e-4, 50), st.sampled_from([16, 256, 65536]), st.integers(-128, 0))
def test_the_step_is_recovered_from_dequantized_values(seed, step, levels, lowest):
    codes = np.random.default_rng(seed).integers(lowest, lowest + levels, 5000)
    assert recover_step(np.float32(codes) * np.float32(step)) == pytest.approx(step, rel=1e-3)


@given(st.integers(0, 999), st.sampled_from([3, 12, 100, 5000]))
def test_unquantized_values_have_no_step(seed, size):
    assert recover_step(np.float32(np.random.default_rng(seed).standard_normal(size))) is None


@given(st.integers(0, 1000), st.sampled_from([-1e4, -65504, -1e9, -1e20, -3.4e38, -np.inf]))
def test_a_mask_is_told_from_signal_at_any_size(seed, value):
    random = np.random.default_rng(seed)
    scores, masked = np.float32(random.normal(0, 10, 64)), np.arange(64) < random.integers(1, 64)
    np.testing.assert_array_equal(find_masked(np.where(masked, scores + np.float32(value), scores)), masked)
    assert not find_masked(scores * 1e4).any()
