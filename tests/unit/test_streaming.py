import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pipeline.errors import EngineError, InputError
from pipeline.tasks import audio, streaming
from pipeline.tasks.spectrogram import Spectrogram


def inverses(numbers):
    return [1 / number for number in numbers]


@given(st.lists(st.integers(0, 30), max_size=60), st.integers(1, 9))
def test_results_come_in_order_up_to_the_first_bad_sample(numbers, window):
    good, got = list(itertools.takewhile(bool, numbers)), []
    with ThreadPoolExecutor(3) as pool:
        results = itertools.chain.from_iterable(streaming.results(inverses, iter(numbers), window, pool))
        if good == numbers:
            got.extend(results)
        else:
            with pytest.raises(InputError, match=rf"Sample {len(good) + 1} \('0'\): .*division by zero"):
                got.extend(results)
    assert got == inverses(good)


def test_an_endless_stream_is_read_only_a_few_windows_ahead():
    stream = itertools.count(1)
    with ThreadPoolExecutor(3) as pool:
        results = streaming.results(inverses, stream, 10, pool)
        assert len(list(itertools.islice(results, 50))) == 50
        results.close()
    assert next(stream) <= 10 * (51 + streaming.AT_ONCE)


def test_a_fault_of_the_stream_or_the_engine_is_not_blamed_on_a_sample():
    def stream():
        yield from range(1, 8)
        raise KeyError("the caller's own")

    def broken(numbers):
        raise EngineError("CUDA is out of memory.")

    with ThreadPoolExecutor(3) as pool:
        with pytest.raises(KeyError):
            (got := []).extend(streaming.results(inverses, stream(), 3, pool))
        assert list(map(len, got)) == [3, 3, 1]
        with pytest.raises(EngineError, match=r"^CUDA"):
            list(streaming.results(broken, range(9), 3, pool))


@pytest.mark.parametrize("length", [0, 1, 5000, 479_999, 480_000])
@pytest.mark.parametrize("settings", [{}, {"feature_size": 128}, {"sampling_rate": 22050, "n_fft": 512}])
def test_a_spectrogram_is_that_of_transformers(length, settings):
    extractor, wave = transformers.WhisperFeatureExtractor(**settings), np.random.default_rng(0).normal(0, 0.1, length)
    wanted = extractor(wave := wave.astype(np.float32), return_tensors="np")["input_features"]
    got = Spectrogram(extractor.to_dict())(wave)
    assert got.dtype == np.float32 and np.abs(got - wanted).max() < 1e-4


def test_a_long_recording_is_cut_in_its_pauses():
    wave, pauses = np.ones(70 * 16000, np.float32), (22, 47)
    for second in pauses:
        wave[second * 16000 : second * 16000 + 6000] = 0
    ends = np.cumsum(list(map(len, audio.pieces(wave, 30 * 16000))))
    assert ends[-1] == len(wave) and len(ends) == 3 and not wave[ends[:-1]].any()
