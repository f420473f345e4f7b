import textwrap

import pytest

from kopt.engine.search.knobs import is_persistent

TIME_LOOPS = {
    "rnn": "h = tanh(tl.load(x + t) + tl.dot(h, w))",
    "rnn by sums": "pre = tl.sum(w * h[None, :], axis=1)\nh = tl.maximum(pre + tl.load(x + t), 0)",
    "gru": "z = tl.sigmoid(tl.dot(h, w) + tl.load(x + t))\nh = z * h + (1 - z) * tl.load(y + t)",
    "linear recurrence": "h = tl.load(a + t) * h + tl.load(x + t)\ntl.store(y + t, h)",
    "state in memory": "h = tl.load(y + t)\ntl.store(y + t + 1, tl.dot(h, w))\ntl.debug_barrier()",
}
OTHER_LOOPS = {
    "product": "acc += tl.dot(tl.load(a), tl.load(b))\na += 32\nb += 32 * n",
    "product with an accumulator": "acc = tl.dot(tl.load(a + t), tl.load(b + t), acc)",
    "sum": "total = total + tl.sum(tl.exp(tl.load(x + t)))",
    "copy": "at = at + 128\nv = tl.load(x + at)\ntl.store(y + at, tl.exp(v))",
    "online softmax": (
        "s = tl.dot(q, tl.load(k + t))\nnew = tl.maximum(top, tl.max(s, 1))\np = tl.exp(s - new)\n"
        "scale = tl.exp(top - new)\ntotal = total * scale + tl.sum(p, 1)\n"
        "acc = acc * scale + tl.dot(p, tl.load(v + t))\ntop = new"
    ),
    "a new sum each time": "v = tl.load(x + t)\nv += tl.sum(v)\ntl.store(y + t, v)",
    "atomic sums": "v = tl.load(x + t)\ntl.store(y + t, v)\ntl.atomic_add(z, tl.sum(v))",
    "welford": "v = tl.load(x + t)\nd = v - mean\nmean = mean + d / (t + 1)\nm2 += d * (v - mean)",
}


def kernel(name, body):
    return f"@triton.jit\ndef {name}(x, y, n):\n    for t in range(n):\n{textwrap.indent(body, ' ' * 8)}\n"


@pytest.mark.parametrize("case", TIME_LOOPS)
def test_a_time_loop_is_persistent_whatever_its_name(case):
    assert is_persistent(kernel("add", TIME_LOOPS[case]))


@pytest.mark.parametrize("case", OTHER_LOOPS)
def test_a_reduction_is_not_whatever_its_name(case):
    assert not is_persistent(kernel("persistent_gru_kernel", OTHER_LOOPS[case]))


def test_a_time_loop_on_the_host_is_not():
    assert not is_persistent(kernel("forward", TIME_LOOPS["rnn"]).removeprefix("@triton.jit\n"))
