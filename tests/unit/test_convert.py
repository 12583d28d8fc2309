"""`convert` and `inspect`, which need no project."""

from hypothesis import given
from hypothesis import strategies as st

from pipeline.building import timing_cache
from pipeline.cli import trtexec, trtexec_options
from pipeline.runtime import trt

NAMES = st.text("ab:/._0", min_size=1)


@given(st.dictionaries(NAMES, st.lists(st.integers(0, 999), max_size=5).map(tuple), min_size=1), st.booleans())
def test_any_shapes_are_read_back(shapes, quoted):
    quote = "'" * quoted
    text = ",".join(f"{quote}{n}{quote}:{'x'.join(map(str, s)) or 'scalar'}" for n, s in shapes.items())
    assert trtexec.shapes("shapes", text, shapes) == shapes


def test_a_star_stands_for_the_other_inputs_and_sizes_have_units():
    assert trtexec.shapes("shapes", "a:2,*:1x4", "abc") == {"a": (2,), "b": (1, 4), "c": (1, 4)}
    sizes = [trtexec_options.workspace(f"workspace:{size}") for size in ("2", "2M", "2MiB", "0.5G", "2048K", "7B")]
    assert sizes == [2 << 20, 2 << 20, 2 << 20, 1 << 29, 2 << 20, 7]


class Timings(bytearray):
    """Stands in for TensorRT's timing cache and its builder's configuration, as RTX stores no timings."""

    def create_timing_cache(self, content):
        return Timings(content)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.in_use = cache
        return True

    def combine(self, other, ignore_mismatch):
        self.extend(set(other) - set(self))

    def serialize(self):
        return bytes(sorted(self))


def test_a_named_timing_cache_is_read_and_updated_in_tensorrts_own_format(tmp_path):
    (file := tmp_path / "t.cache").write_bytes(b"a")
    with timing_cache.kept_in(file), timing_cache.kept(trt.load("rtx"), config := Timings()):
        assert config.in_use == b"a"
        config.in_use.extend(b"b")
        file.write_bytes(b"ac")  # another build's
    assert file.read_bytes() == b"abc"
