"""From Megatron-LM's several ways to place layers on stages, to the layers of each chunk."""

import re

from planner.trainers.reading.reading import Reading

_KEY = "layer_split"
_LAYOUT = "pipeline_model_parallel_layout"
_CHUNK_SIZE, _CHUNKS = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_EMBEDDING, _LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
_LONGEST_LAYOUT = 10_000


def read_stages(reading: Reading) -> None:
    pp, layers = reading.value("pp", 1), reading.count("num_layers", _KEY)
    names = [name for name in (_LAYOUT, _CHUNK_SIZE, _CHUNKS, _FIRST, _LAST, _EMBEDDING, _LOSS) if reading.given(name)]
    reading.mark_used(*names)
    if pp == 1:
        return
    if pattern := reading.get(_LAYOUT, _KEY):
        if others := [name for name in names[1:] if reading.settings[name].document.form == "command"]:
            raise reading.fault(others[0], "Megatron-LM refuses it beside --pipeline-model-parallel-layout.")
        split = [chunk.count("t") for chunk in _expanded(reading, str(pattern)).split("|")]
    elif "|" in (hybrid := reading.text("hybrid_layer_pattern", _KEY)):
        split, names = [len(chunk) for chunk in hybrid.partition("/")[0].split("|")], ["hybrid_layer_pattern"]
    elif names and layers:
        split = _counted_split(reading, pp, layers, names[0])
    else:
        reading.state("virtual_stages", reading.count(_CHUNKS, "virtual_stages"), _CHUNKS)
        return
    if len(split) % pp:
        raise reading.fault(names[0], f"its {len(split)} chunks do not divide among {pp} stages.")
    if len(split) > pp:
        reading.state("virtual_stages", len(split) // pp, *names)
        reading.state("schedule", "interleaved", *names)
    if len(set(split)) > 1:
        reading.state(_KEY, tuple(split), *names)


def _expanded(reading: Reading, pattern: str) -> str:
    """Write out the repeats of a layout such as `Et*3|(tt|)*29,m|L`."""

    def repeated(match: re.Match[str]) -> str:
        return ((match[1] or match[2]) * int(match[3]))[:_LONGEST_LAYOUT]

    text = pattern.replace(",", "")[:1000]
    for repeat in (r"\(([^()]+)\)()\*([0-9]{1,4})", r"()([EtmL|])\*([0-9]{1,4})"):
        text = re.sub(repeat, repeated, text)[:_LONGEST_LAYOUT]
    if not re.fullmatch("[EtmL|]+", text):
        raise reading.fault(_LAYOUT, "this is no layout. It is written like Et*3|(tt|)*29,m|L.")
    return text


def _counted_split(reading: Reading, pp: int, layers: int, name: str) -> list[int]:
    """The embedding and the loss may each take the place of a layer, or the end stages may have counts of their own."""
    embedding, loss = (1 if reading.is_on(flag, _KEY) else 0 for flag in (_EMBEDDING, _LOSS))
    first, last, size = (reading.count(flag, _KEY) for flag in (_FIRST, _LAST, _CHUNK_SIZE))
    places, ends = layers + embedding + loss, [count for count in (first, last) if count]
    virtual = places // (pp * size) if size else reading.count(_CHUNKS, _KEY) or 1
    middle, left = divmod(places - sum(ends), max(1, pp - len(ends)))
    by_stage = [first or middle, *[middle] * (min(pp, layers + 2) - 2), last or middle]
    if left or sum(by_stage) != places or not 0 < virtual <= places or any(count % virtual for count in by_stage):
        raise reading.fault(name, f"Megatron-LM cannot split {layers} layers over {pp} stages like this.")
    split = [count // virtual for count in by_stage] * virtual
    split[0] -= embedding
    split[-1] -= loss
    return split
