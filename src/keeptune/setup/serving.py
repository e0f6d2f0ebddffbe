"""What breaks a model as it is served, whatever its weights: its context, stop tokens and other settings."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import GenerationConfig

from keeptune.measure.answers import token_list
from keeptune.measure.scoring import Retokenization, targets_of
from keeptune.models import files
from keeptune.models.source import ModelSource
from keeptune.progress import Warnings
from keeptune.runs.records import BUILTIN_PREFIX, Fault
from keeptune.setup.measurement import Measurement, ModelOutputs

Settings = dict[str, Any]

_CUT_OFF, _TOO_LONG = "cuts its answers off", "keeps it from ending a short answer"
# Values that no model is served with on purpose, and what they do.
_HARMFUL: dict[str, tuple[Callable[[Any, Settings], object], str]] = {
    "temperature": (lambda value, given: value > 1.5 and given.get("do_sample"), "makes its answers noise"),
    "repetition_penalty": (lambda value, _: not 0.9 <= value <= 1.5, "distorts every word that recurs"),
    "no_repeat_ngram_size": (lambda value, _: value < 3, "forbids it to use a name or a phrase twice"),
    "max_new_tokens": (lambda value, _: value < 32, _CUT_OFF),
    # Older releases of transformers wrote their default of 20 into the file.
    "max_length": (lambda value, given: 20 != value < 64 and not given.get("max_new_tokens"), _CUT_OFF),
    "min_new_tokens": (lambda value, _: value > 16, _TOO_LONG),
    "min_length": (lambda value, _: value > 64, _TOO_LONG),
}
_BANS = "suppress_tokens", "bad_words_ids", "sequence_bias"
_OTHERS = "do_sample", "top_k", "top_p", "min_p", "num_beams", "stop_strings"
_MOST_BANNED, _RARE_WORDS = 0.01, 2  # a share of a probe's tokens, and the count that a small one is allowed
_DECIDING_BIAS = 20  # more than the logits of a likely and an unlikely token differ by
_FEW, _MANY = 0.1, 0.25  # of the answers to the built-in prompts


def generation_settings(source: ModelSource) -> Settings:
    """As transformers would load them. PEFT reads none from an adapter's folder."""
    if source.labels:
        return {}
    if source.loaded:
        found = source.loaded.generation_config.to_dict()
    elif source.adapter and source.base:
        return generation_settings(source.base)
    elif file := files.find(source.location, "generation_config.json"):
        found = files.read_json(file)
    else:
        found = GenerationConfig.from_model_config(source.config).to_dict()
    named = {name: found[name] for name in (*_HARMFUL, *_BANS, *_OTHERS) if found.get(name)}
    return named | {"eos_token_id": token_list(found.get("eos_token_id"))}


def context_faults(base: ModelSource, tuned: ModelSource) -> list[Fault]:
    old, new = (getattr(source.config.get_text_config(), "sliding_window", None) for source in (base, tuned))
    if tuned.context_length < base.context_length:
        cut = f"context is cut from {base.context_length:,} to {tuned.context_length:,} tokens"
        key = "model_max_length and max_position_embeddings" if tuned.labels else "max_position_embeddings"
    elif new and new < (old or base.context_length):
        cut, key = f"attention is cut to the last {new:,} tokens", "sliding_window"
    else:
        return []
    return [
        Fault(kind="context", message=f"The tuned model's {cut}. Restore the base's {key}.", harmful=True)
    ]


def serving_faults(
    base: ModelSource,
    tuned: ModelSource,
    measurement: Measurement,
    translation: Retokenization | None,
    warnings: Warnings,
) -> list[Fault]:
    """Those that need the probes' tokens, and no weights."""
    faults = _translation_faults(translation) if translation else []
    if tuned.labels:
        return faults
    old, new = generation_settings(base), generation_settings(tuned)
    harms = _stop_harms(base, tuned, old["eos_token_id"], new["eos_token_id"], measurement, translation)
    changed = {name: value for name, value in new.items() if value != old.get(name)}
    changed.pop("eos_token_id", None)
    if "do_sample" in changed and "temperature" in new:
        changed["temperature"] = new["temperature"]
    for name, (harmful, effect) in _HARMFUL.items():
        if isinstance(value := changed.get(name), int | float) and harmful(value, new):
            harms.append(f"has {name} = {value:g}, which {effect}. Remove it from generation_config.json")
    harms += _ban_harms(changed, new["eos_token_id"], measurement)
    harms += _stop_string_harms(changed.get("stop_strings", []), measurement)
    if changed and not harms:
        warnings.add(
            f"The tuned model has other generation settings ({', '.join(sorted(changed))}). They are "
            "taken as intended, and the answers of both models are greedy."
        )
    return faults + [_harm(harm) for harm in harms]


def running_on_faults(before: ModelOutputs, after: ModelOutputs) -> list[Fault]:
    """A model can learn to end its turns with a token that neither its settings nor the base's stop at."""
    old, new = (sum(said.runs_on for said in reading.behaviour) for reading in (before, after))
    if not after.behaviour or old > _FEW * len(before.behaviour) or new < _MANY * len(after.behaviour):
        return []
    return [
        _harm(
            f"would run on past the end of {new} of {len(after.behaviour)} answers. Add the token that ends "
            "a turn to eos_token_id in generation_config.json; an adapter has none, and must be merged first"
        )
    ]


def _harm(what: str) -> Fault:
    return Fault(kind="generation", message=f"The tuned model {what}.", harmful=True)


def _translation_faults(translation: Retokenization) -> list[Fault]:
    faults = []
    if translation.garbled:
        message = "The tuned model's tokenizer does not give text back as it was. Save the base's with it."
        faults.append(Fault(kind="tokenizer", message=message, harmful=True))
    if translation.refused:
        message = (
            f"The tuned model's tokenizer or chat template cannot take {translation.refused:,} of the rows "
            "that the base's takes. Save those that it was trained with."
        )
        faults.append(Fault(kind="template", message=message, harmful=True))
    return faults


def _stop_harms(
    base: ModelSource,
    tuned: ModelSource,
    old: list[int],
    new: list[int],
    measurement: Measurement,
    translation: Retokenization | None,
) -> list[str]:
    encoder = measurement.encoder
    own = translation.encoder if translation else encoder
    turn = own.end_of_turn if own.template else []
    # A token that was added for the template can only have been trained to end turns.
    added = bool(turn) and own.decode(turn) != encoder.decode(turn)
    configs = (getattr(source.config.get_text_config(), "eos_token_id", None) for source in (base, tuned))
    # Transformers reads the first file, and converters such as llama.cpp's the second.
    for file, (was, now) in ("generation_config.json", (old, new)), ("config.json", map(token_list, configs)):
        main = file != "config.json"
        # With no template, it is the tuned model's own end token that closes an answer.
        endings = [*turn, *encoder.end, *([] if own.template else own.end)]
        if turn and main and (added or {*was} & {*encoder.end_of_turn}):
            endings = turn
        elif not {*was} & {*encoder.end_of_turn, *encoder.end}:
            continue
        if not {*now} & {*endings} and (main or now):
            return [
                f"never stops: its answers end with {own.decode(endings[:1])}, which is not in its "
                f"eos_token_id. Add {endings[0]} to that in {file}"
            ]
    words = range(len(encoder.tokenizer))
    if early := [one for one in new if one in words and one not in (*old, *own.control, *turn)]:
        return [
            f"stops at {own.decode(early[:1])!r}, which is ordinary text. Remove {early[0]} from "
            "eos_token_id in generation_config.json"
        ]
    return []


def _stop_string_harms(strings: str | list[str], measurement: Measurement) -> list[str]:
    """A line break or a speaker's name may well be meant to end an answer. Part of most prose cannot be."""
    prose = (probe for probe in measurement.probes if probe.name == BUILTIN_PREFIX + "prose")
    texts = [measurement.encoder.decode(targets_of(item.parts[0])) for probe in prose for item in probe.items]
    for string in [strings] if isinstance(strings, str) else strings:
        if "\n" not in string and 2 * sum(string in text for text in texts) > len(texts):
            return [
                f"stops at {string!r}, which is ordinary text. Remove it from stop_strings in "
                "generation_config.json"
            ]
    return []


def _ban_harms(changed: Settings, stops: Sequence[int], measurement: Measurement) -> list[str]:
    banned = {*changed.get("suppress_tokens", [])}
    # Transformers lets a model stop even if its end token is among the bad words.
    words = {ids[0] for ids in changed.get("bad_words_ids", []) if len(ids) == 1} - {*stops}
    given = changed.get("sequence_bias", [])
    biases = {
        ids[0]: bias for ids, bias in (given.items() if isinstance(given, dict) else given) if len(ids) == 1
    }
    if forced := [token for token, bias in biases.items() if bias >= _DECIDING_BIAS]:
        return [
            f"writes token {forced[0]} whatever it is asked. Correct sequence_bias in generation_config.json"
        ]
    banned |= {token for token, bias in biases.items() if bias <= -_DECIDING_BIAS}
    if not (banned := banned | words):
        return []
    cure = f"Correct {' and '.join(name for name in _BANS if name in changed)} in generation_config.json"
    if banned.intersection(stops):
        return [f"may not write a token that it stops at. {cure}"]
    for probe in measurement.probes:
        hits = [token in banned for item in probe.items for part in item.parts for token in targets_of(part)]
        if sum(hits) > max(_RARE_WORDS, _MOST_BANNED * len(hits)):
            return [f"may not write {sum(hits) / len(hits):.0%} of the tokens of {probe.name}. {cure}"]
    return []
