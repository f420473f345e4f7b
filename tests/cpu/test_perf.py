from xml.etree import ElementTree

from kopt.hw.profilers import flame_graph, perf


def test_counters_add_up_over_kinds_of_core_and_skip_what_is_missing():
    text = (
        "# started\n\n12.5;msec;task-clock:u;12500;100.00;;\n600;;cpu_core/cycles:u/;1;100.00;;\n"
        "400;;cpu_atom/cycles:u/;1;100.00;;\n2500;;instructions:u;1;100.00;2.5;insn per cycle\n"
    )
    assert perf.parse_counters(text + "<not supported>;;cache-references;0;100.00;;\n") == {"ipc": 2.5}
    assert perf.parse_counters("80;;cache-references;1\n20;;cache-misses;1\n") == {"cache_miss_pct": 25}


def test_stacks_are_counted_from_the_outermost_frame():
    sample = "\n\t 11 [unknown] (/lib/libc.so.6)\n\t 2f at::add(int) (/a b/torch.so)\n\t 0 [unknown] ([unknown])\n"
    assert perf.parse_stacks(f"{sample}\n{sample}\nnoise") == {("at::add(int)", "[libc.so.6]"): 2}


def test_flame_graph_is_to_scale_and_keeps_symbols_as_text():
    svg = ElementTree.fromstring(flame_graph.render({("main", "f<script>&\x01"): 3, ("main",): 1}))
    widths = {box[0].text.split(":")[0]: float(box[1].get("width")) for box in svg.findall("{*}g")}
    assert widths == {"all": 1200, "main": 1200, "f<script>&": 900}
