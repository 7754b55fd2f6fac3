"""The sets of arguments that the evidence suggests for a factory, each with the weight of that evidence."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from nnconvert._forward.project.evidence import Evidence, Section, config_evidence
from nnconvert._forward.project.factories import REQUIRED, Factory
from nnconvert._forward.project.matching import returned_calls
from nnconvert._forward.project.project import Project
from nnconvert._forward.project.sites import Site, find_sites, is_smoke_test, is_switched_off, nearness
from nnconvert._runtime.project.source import CODE_SUFFIXES, last_name
from nnconvert._runtime.project.trial import Fields

# How much a source counts. Fits of the highest rank must agree; the others are passed over.
GUESSED, DEFAULTS, HINTED, STATED, NAMED = 1, 2, 3, 4, 6
_STORED_NAME_BONUS = 10
_MOST_SECTIONS = 3
_MOST_TABLE_FILES = 8
_MERGES = re.compile(r"merge_from_file|update_config|cfg_from_file|OmegaConf\.merge|yaml\.")
_READS_CONFIG = re.compile(r"(?i)yaml|json|toml|conf|cfg")
CONFIG_FILE = re.compile(r"\w*(config|cfg|settings|hparams)s?")
_SETTINGS_NAME = re.compile(r"(?i)(\w+_)?(args|opts?|options|cfg|conf|config|configs|h?params|hps?|settings)|h")


@dataclass(eq=False)
class Start:
    factory: Factory
    rank: int
    rank_if_changed: int  # once the tensors have overruled one of its values
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    site: Site | None = None
    evidence: Evidence | None = None
    typed: Mapping[str, Any] = field(default_factory=dict)

    @property
    def unknown(self) -> list[str]:
        """What the call passes, or the factory demands, and nothing states."""
        required = [name for name, default in self.factory.defaults.items() if default is REQUIRED]
        return [
            name
            for name in dict.fromkeys([*required, *(self.site.unknown if self.site else ())])
            if name not in self.values
        ]

    def given(self, values: Mapping[str, Any], source: str) -> "Start":
        merged = {
            name: _merged(self.values.get(name, self.factory.defaults.get(name)), value)
            for name, value in values.items()
        }
        return replace(self, values=self.values | merged, sources=self.sources | dict.fromkeys(values, source))


def find_starts(project: Project, factory: Factory, typed: Mapping[str, Any]) -> list[Start]:
    sites = find_sites(project, factory)
    bare = Start(factory, DEFAULTS, GUESSED)
    if sites and bare.unknown:
        bare.rank = GUESSED
    elif not sites and not factory.is_class:  # a function's defaults are one of the project's own models
        bare = Start(factory, HINTED, DEFAULTS)
    at_sites = [_at_site(project, factory, site) for site in sites]
    incomplete = [start for start in at_sites if start.site and (start.site.unknown or start.site.passes_more)]
    merging = [start for start in at_sites if start not in incomplete and _merges_a_config(project, start)]
    starts = [*at_sites, bare, *_from_configs(project, incomplete + merging, bare, sites)]
    starts += [start for base in (*incomplete, bare) for start in _from_parsers(project, base)]
    starts = [variant for start in starts for variant in _with_stored(project, start, sites)]
    stored_words = {re.split("[.:]", text)[-1].lower() for text in project.stored.strings}
    bonus = _STORED_NAME_BONUS * (factory.name.lower() in stored_words - {"model", "net"})
    bonus += _closeness(project, factory)
    ranked = [replace(s, rank=s.rank + bonus, rank_if_changed=s.rank_if_changed + bonus, typed=typed) for s in starts]
    return sorted((start.given(typed, "--args") for start in ranked), key=lambda start: -start.rank)


def is_settings(factory: Factory, name: str) -> bool:
    return bool(_SETTINGS_NAME.fullmatch(name)) or len(factory.settings_read_from(name)) > 2


def _closeness(project: Project, factory: Factory) -> int:
    """In a tree of many projects, the one that holds the checkpoint counts for more."""
    shared = set(project.files.checkpoint.resolve().parents).intersection(factory.path.parents if factory.path else ())
    depth = sum(project.root in folder.parents for folder in shared)
    return min(depth + 1, 3) if depth else 0


def _at_site(project: Project, factory: Factory, site: Site) -> Start:
    near, function = nearness(project, site), site.place.function
    is_in_factory = (
        function is not None and not site.place.owner and site.call in returned_calls(function) and not site.trains
    )
    if is_switched_off(project, site) and near < 2:
        rank, changed = HINTED, DEFAULTS
    elif near > 0:
        rank, changed = NAMED + near, STATED + near
    elif is_in_factory and site.unknown and site.place.path == factory.path:  # that function is a candidate itself
        rank, changed = GUESSED, GUESSED
    elif near < 0 or (is_in_factory and (site.place.path == factory.path or site.passes_more)):
        rank, changed = DEFAULTS, GUESSED + (near < 0)
    else:
        rank, changed = HINTED if is_smoke_test(project, site, factory) else STATED, DEFAULTS
    return Start(factory, rank, changed, site=site).given(site.values, site.source)


def _from_configs(project: Project, incomplete: list[Start], bare: Start, sites: list[Site]) -> Iterator[Start]:
    """The `incomplete` calls as each config would complete them, or the config alone if there are none."""
    factory, files = bare.factory, project.files
    words = {*factory.defaults, *(word for name in factory.defaults for word in factory.settings_read_from(name))}
    words |= {last_name(site.nodes[name]) for site in sites for name in site.unknown} - {""}
    with_tables = [
        path for path in files.mentioning([factory.name], _MOST_TABLE_FILES) if _quotes(files.text(path), factory)
    ]
    if incomplete or bare.unknown or (not sites and any(is_settings(factory, name) for name in factory.defaults)):
        with_tables += filter(None, [factory.path, *(start.site.place.path for start in incomplete if start.site)])
        with_tables += [path for path in files.code if CONFIG_FILE.fullmatch(path.stem)][:_MOST_TABLE_FILES]
    tables = [table for path in dict.fromkeys(with_tables) for table in project.tables(path)]
    reads_configs = not sites or any(not s.is_literal and _READS_CONFIG.search(files.text(s.place.path)) for s in sites)
    is_scripted = bool(sites) and any(map(files.is_run_on_checkpoint, files.code))  # then its call has those options
    is_scripted &= not any(files.is_run_on_checkpoint(start.site.place.path) for start in incomplete if start.site)
    for config in (*([] if is_scripted else [project.commands]), *config_evidence(files, words), *tables):
        is_named = _belongs_to_checkpoint(project, config)
        names_factory = factory.name in {re.split("[.:]", text)[-1] for text in config.strings}
        for base in incomplete or ([bare] if is_named or names_factory or reads_configs else []):
            rank = max(base.rank, STATED) + (NAMED - 1) * is_named + names_factory
            for start in _completed(base, config, only_unknown=bool(base.site and not base.site.passes_more)):
                yield replace(start, rank=rank, rank_if_changed=max(base.rank_if_changed - 1, GUESSED) + names_factory)


def _merges_a_config(project: Project, start: Start) -> bool:
    """The call passes default settings, over which its script lays a file that is named when it is run."""
    text = project.files.text(start.site.place.path) if start.site else ""
    return bool(_MERGES.search(text)) and any(is_settings(start.factory, name) for name in start.values)


def _quotes(text: str, factory: Factory) -> bool:
    return f'"{factory.name}"' in text or f"'{factory.name}'" in text


def _from_parsers(project: Project, base: Start) -> list[Start]:
    """The parser in the file of the call counts alone, if it has what the call lacks."""
    passes_more = base.site is not None and base.site.passes_more
    parsers = project.parsers if base.unknown or passes_more else []
    starts = [start for parser in parsers for start in _completed(base, parser, only_unknown=not passes_more)]
    return [s for s in starts if s.evidence and s.site and s.evidence.path == s.site.place.path] or starts


def _belongs_to_checkpoint(project: Project, config: Evidence) -> bool:
    """It names the checkpoint, shares its name, or is of the same run: in its folder or the one above."""
    files, path = project.files, config.path
    if path is None:
        return config is project.commands or any(map(files.names_checkpoint, config.strings))
    checkpoint = files.checkpoint.resolve()
    is_of_the_run = path.parent in checkpoint.parents[:2] and path.parent != files.root
    is_alone = sum(other.parent == path.parent for other in files.configs) <= 2
    is_namesake = path.stem in (checkpoint.name.partition(".")[0], checkpoint.parent.name)
    return files.names_checkpoint(files.text(path)) or is_namesake or (is_of_the_run and is_alone)


def _completed(base: Start, evidence: Evidence, only_unknown: bool) -> Iterator[Start]:
    names = base.unknown if only_unknown else [name for name in base.factory.defaults if name not in base.values]
    if evidence.path is None or evidence.path.suffix not in CODE_SUFFIXES:
        names += [name for name in base.values if is_settings(base.factory, name)]
    for section in _sections_for(base, evidence):
        if values := _supplied(base, evidence, section, names):
            yield replace(base.given(values, evidence.source), evidence=evidence)


def _with_stored(project: Project, start: Start, sites: list[Site]) -> Iterator[Start]:
    """What the checkpoint stores beats any other source, unless the training code shows that it never got there."""
    factory = start.factory
    for section in _sections_for(start, project.stored):
        names = list(factory.defaults)
        is_the_arguments = bool(section.own) and section.own.keys() <= factory.defaults.keys()
        if not is_the_arguments and any(site.trains for site in sites):
            names = [name for name in names if _may_be_an_option(name, factory, sites)]
        if start.site:  # a computed value has been worked out from the stored options already
            computed = [
                n
                for n, node in start.site.nodes.items()
                if isinstance(node, ast.BinOp | ast.Call | ast.UnaryOp | ast.IfExp)
            ]
            names = [
                name for name in names if name not in computed or name not in start.values or is_settings(factory, name)
            ]
        yield start.given(_supplied(start, project.stored, section, names, _spellings(sites)), project.stored.source)


def _may_be_an_option(name: str, factory: Factory, sites: list[Site]) -> bool:
    training = [site for site in sites if site.trains]
    is_spread = any(keyword.arg is None for site in sites for keyword in site.call.keywords)
    is_fixed = all(isinstance(site.nodes.get(name), ast.Constant) for site in training)
    is_passed = any(name in site.nodes for site in sites)
    return is_spread or (not is_fixed and (is_passed or factory.defaults[name] is REQUIRED))


def _spellings(sites: list[Site]) -> dict[str, str]:
    """The option that an argument comes from, as `n_head` in `heads=args.n_head`."""
    pairs = ((name, node) for site in sites for name, node in site.nodes.items())
    return {name: last_name(node) for name, node in pairs if last_name(node)}


def _sections_for(start: Start, evidence: Evidence) -> list[Section]:
    names = {*start.factory.defaults, *_spellings([start.site] if start.site else []).values()}
    return evidence.best_sections(names)[:_MOST_SECTIONS] or [Section({}, {})]


def _supplied(
    start: Start, evidence: Evidence, section: Section, names: list[str], spellings: Mapping[str, str] | None = None
) -> dict[str, Any]:
    factory, found = start.factory, {}
    spellings = {**(spellings or {}), **_spellings([start.site] if start.site else [])}
    entries = section.inherited | section.own
    for name in names:
        current = start.values.get(name, factory.defaults.get(name, REQUIRED))
        if is_settings(factory, name):
            if settings := _settings(factory, name, evidence):
                found[name] = settings
            continue
        for word in filter(None, (spellings.get(name), name)):
            with suppress(KeyError):
                value = entries[word] if word in entries or name not in start.unknown else evidence.lookup(word)
                if _is_same_kind(value, current):
                    found[name] = value
                    break
    return found


def _settings(factory: Factory, name: str, evidence: Evidence) -> dict[Any, Any] | None:
    """The section that an argument such as `config` stands for."""
    if read := factory.settings_read_from(name):
        return next((section.own for section in evidence.best_sections(read)), None)
    holders = (section.own[name] for section in evidence.sections if isinstance(section.own.get(name), dict))
    return next(holders, max((section.own for section in evidence.sections), key=len))


def _is_same_kind(value: Any, current: Any) -> bool:
    """An option "relu" is not the class that it stands for, and a section `encoder` is no encoder."""
    if current is REQUIRED or current is None:
        return True
    return (
        not callable(current)
        and isinstance(value, dict) == isinstance(current, dict)
        and (value is not None or not isinstance(current, int))
    )


def _merged(base: Any, value: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(value, dict)) or isinstance(value, Fields):
        return value
    entries = base | {key: _merged(base.get(key), item) for key, item in value.items()}
    return Fields(base.template, entries) if isinstance(base, Fields) else entries
