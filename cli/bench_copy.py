"""`kvferry bench copy`. It needs torch, but neither vLLM nor the rest of kvferry's dependencies."""

from dataclasses import asdict
from itertools import product
from typing import Annotated

import typer

from kvferry.cli.arguments import one_of
from kvferry.cli.output import JsonOption, print_json, print_table, with_progress


def copy(
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help="8b, 70b-shard, mla, hybrid or small. Default: all."),
    ] = None,
    layouts: Annotated[
        list[str] | None,
        typer.Option("--layout", help="One of vLLM's six, or 'all'. Default: LBNHC and BLHNC."),
    ] = None,
    sizes_mib: Annotated[
        list[int] | None,
        typer.Option("--mib", min=1, help="Size of a transfer. Default: 64 and 512."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000)] = 5,
    as_json: JsonOption = False,
) -> None:
    """Measure store, load and both-ways bandwidth, on CUDA if it is present."""
    from kvferry.bench.copy import Rates, default_device, measure_copy
    from kvferry.bench.shapes import LAYOUTS, PRESETS

    shapes = [one_of(name, PRESETS) for name in shapes or PRESETS]
    layouts = [one_of(name, [*LAYOUTS, "all"]) for name in layouts or ("LBNHC", "BLHNC")]
    layouts = list(LAYOUTS) if "all" in layouts else layouts
    device = default_device()
    cases = list(product(shapes, layouts, sizes_mib or (64, 512)))
    results = [
        (shape, layout, measure_copy(device, PRESETS[shape], layout, mib << 20, repeats))
        for shape, layout, mib in with_progress(cases, "Copying")
    ]
    if as_json:
        rows = [{"shape": shape, "layout": layout} | asdict(r) for shape, layout, r in results]
        print_json({"device": str(device.torch_device), "unit": "GB/s", "results": rows})
        return

    def cell(rates: Rates) -> str:
        return f"{rates.kvferry:.1f} ({rates.kvferry / rates.limit:.0%})"

    print_table(
        ["Shape", "Layout", "MiB", "Store", "Load", "Both ways", "Limit", "Per block"],
        [
            (
                *(shape, layout, r.num_bytes >> 20, cell(r.store), cell(r.load), cell(r.both)),
                f"{r.store.limit:.1f} / {r.load.limit:.1f}",
                f"{r.store.per_block:.1f} / {r.load.per_block:.1f}",
            )
            for shape, layout, r in results
        ],
        f"GB/s on {device.torch_device}, with the share of one contiguous copy (the limit). "
        "Pairs are store / load. All bytes matched.",
    )
