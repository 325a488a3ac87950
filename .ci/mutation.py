"""Mutation testing of the privacy core: `make mutation`, or `python .ci/mutation.py TARGET` for one target.

mutmut generates the mutants. `mutmut run` is not used, because it skips decorated functions and module constants,
which hold most of the privacy logic. Here each mutant replaces a function's code object, or a constant, in a forked
pytest process. That process runs the tests that execute the mutated statement, and stops at the first failure.

Results are stored in .mutation_cache/, so a second run tries only new tests, on mutants that are still alive. Delete
that directory after weakening or removing a test. Equivalent mutants are listed in mutation_equivalents.toml.
A constant that is read only while its module is imported is replaced too late, so its mutants count as survivors.
"""

# ruff: noqa: T201

import argparse
import ast
import gc
import hashlib
import importlib
import inspect
import json
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
import textwrap
import time
import tomllib
import warnings
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from functools import cached_property, reduce
from itertools import zip_longest
from pathlib import Path

import hypothesis
import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = ROOT / ".mutation_cache"
TARGETS = {  # name: (source files, test files)
    "mechanisms": ("mechanisms/*.py", ["tests/mechanisms"]),
    "accounting": ("accounting/*.py", ["tests/accounting"]),
    "rounds": ("federation/round_mechanisms.py", ["tests/federation/test_round_mechanisms.py"]),
}
# A subprocess imports the unmutated source. The comparison with OpenDP is slow, and repeats the mass function tests.
EXCLUDED_TESTS = "process or second_writer or import_loads or opendp"
MIN_KILL_RATE = 0.95
MEMORY_LIMIT_BYTES = 4 << 30


@dataclass(frozen=True)
class Mutant:
    """One mutated function or constant.

    Attributes:
        id: The module, the definition and the first changed line.
        path: The source file, relative to the repository.
        name: The qualified name of the function, or "" for a constant.
        lines: The first and last line of the mutated statement, or of the file for a constant.
        source: The mutated definition, without decorators.
        original_line: The first changed line before the mutation.
    """

    id: str
    path: str
    name: str
    lines: list[int]
    source: str
    original_line: str

    @cached_property
    def key(self):
        return compute_digest(self.id + self.source)


def compute_digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def import_source(path):
    return importlib.import_module("dpxfin." + path.removesuffix(".py").replace("/", "."))


def generate_mutants(path):
    """Yield mutmut's mutants of every function and upper-case constant in the file `path`."""
    import libcst
    from mutmut.mutation.file_mutation import create_mutations, deep_replace

    lines = (ROOT / path).read_text().splitlines()
    tree = ast.parse("\n".join(lines))
    definitions = [("", node) for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    definitions = [(name, node) for name, node in definitions if re.match(r"[A-Z_0-9, ()]+[:=]", ast.unparse(node))]
    for parent in [tree, *(node for node in tree.body if isinstance(node, ast.ClassDef))]:
        prefix = "" if parent is tree else f"{parent.name}."
        definitions += [(prefix + node.name, node) for node in parent.body if isinstance(node, ast.FunctionDef)]

    id_counts = Counter()
    for name, definition in definitions:
        offset = definition.lineno - 1  # `lineno` is that of `def`, so this drops the decorators
        original = [line[definition.col_offset :] for line in lines[offset : definition.end_lineno]]
        module, mutations, *_ = create_mutations(path, "\n".join(original) + "\n")
        statements = [node for node in ast.walk(definition) if isinstance(node, ast.stmt)]
        for mutation in mutations:
            source = libcst.ensure_type(
                deep_replace(module, mutation.original_node, mutation.mutated_node), libcst.Module
            ).code
            pairs = enumerate(zip_longest(original, source.splitlines(), fillvalue=""), start=offset + 1)
            line_number, (before, after) = next((number, pair) for number, pair in pairs if pair[0] != pair[1])
            statement = min(
                (node for node in statements if node.lineno <= line_number <= node.end_lineno),
                key=lambda node: node.end_lineno - node.lineno,
            )
            mutant_id = f"{Path(path).stem}.{name or 'constant'}: {after.split('  # ')[0].strip()}"
            id_counts[mutant_id] += 1
            suffix = f" #{id_counts[mutant_id]}" if id_counts[mutant_id] > 1 else ""
            line_range = [statement.lineno, statement.end_lineno] if name else [1, len(lines)]
            yield Mutant(mutant_id + suffix, path, name, line_range, source, before.strip())


def load_mutants(path):
    """Return the mutants of the file `path`, from the cache if the file is unchanged."""
    cache_path = CACHE_DIRECTORY / f"mutants-{compute_digest(path + (ROOT / path).read_text())}.json"
    if not cache_path.exists():
        cache_path.write_text(json.dumps([asdict(mutant) for mutant in generate_mutants(path)]))
    return [Mutant(**fields) for fields in json.loads(cache_path.read_text())]


def apply_mutant(mutant):
    """Replace the function's code and defaults, or the constant, in this process."""
    module, definitions = import_source(mutant.path), {}
    if not mutant.name:
        exec(mutant.source, vars(module), definitions)
        packages = ("dpxfin.mechanisms", "dpxfin.accounting", "dpxfin.federation")
        importers = [importer for name, importer in sys.modules.items() if name.startswith(packages)]
        for name, value in definitions.items():
            original = getattr(module, name)
            for importer in importers:
                if vars(importer).get(name) is original:
                    setattr(importer, name, value)
        return
    function = reduce(inspect.getattr_static, mutant.name.split("."), module)
    function = inspect.unwrap(getattr(function, "fget", None) or getattr(function, "func", function))
    exec(
        "class Scope:\n" + textwrap.indent(mutant.source, "    "), vars(module), definitions
    )  # `super()` needs a class
    replacement = vars(definitions["Scope"])[function.__name__]
    for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
        setattr(function, attribute, getattr(replacement, attribute))


class MutationPlugin:
    """Replaces pytest's test loop: records each test's lines and CPU time, then tests the mutants."""

    def __init__(self, mutants, results, results_path, time_budget):
        self.mutants, self.results, self.results_path, self.time_budget = mutants, results, results_path, time_budget
        self.modules = {mutant.path: import_source(mutant.path) for mutant in mutants}
        self.tests_by_line, self.cpu_times, self.fingerprints = defaultdict(set), {}, {}
        self.is_child = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        hypothesis.settings.register_profile("mutation", hypothesis.settings(), phases=["explicit", "generate"])
        hypothesis.settings.load_profile("mutation")  # shrinking a failure would only take time

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call):
        if self.is_child and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item):
        """Run one test inside pytest's wrappers, which apply its warning filters, and print nothing."""
        for report in runtestprotocol(item, log=False):
            if report.failed:
                pytest.exit(f"{item.nodeid} fails without a mutant:\n{report.longreprtext}", returncode=2)
        return True

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            pytest.exit("test collection failed", returncode=2)
        self.record_baseline(session.items)
        gc.freeze()
        warnings.filterwarnings("ignore", ".*multi-threaded")  # the threads are idle ones of libraries
        kill_counts, controlled_tests = defaultdict(Counter), set()
        for mutant in self.mutants:
            result = self.results.get(mutant.key, {"status": "survived", "passed": []})
            if result["status"] != "survived":
                continue
            tests = self.select_tests(mutant, set(result["passed"]), kill_counts[mutant.path, mutant.name])
            status, passed_count = self.run_forked(mutant, tests) if tests else ("survived", 0)
            result = {"key": mutant.key, "status": status}
            if status == "survived":
                passed = self.results.get(mutant.key, {}).get("passed", [])
                result["passed"] = passed + [self.fingerprints[test] for test in tests]
            elif passed_count >= 0:
                test = tests[passed_count]
                if test not in controlled_tests and self.run_forked(None, [test])[0] != "survived":
                    pytest.exit(f"{test.nodeid} fails in a forked process without a mutant", returncode=2)
                controlled_tests.add(test)
                kill_counts[mutant.path, mutant.name][test] += 1
                result["test"] = test.nodeid
            self.results[mutant.key] = result
            with self.results_path.open("a") as results_file:
                results_file.write(json.dumps(result) + "\n")
        return True

    def record_baseline(self, tests):
        paths = {module.__file__: path for path, module in self.modules.items()}
        monitoring = sys.monitoring

        def record_line(code, line_number):
            if code.co_filename in paths:
                self.tests_by_line[paths[code.co_filename], line_number].add(test)
            return monitoring.DISABLE

        monitoring.use_tool_id(monitoring.COVERAGE_ID, "mutation")
        monitoring.register_callback(monitoring.COVERAGE_ID, monitoring.events.LINE, record_line)
        monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.LINE)
        for test in tests:
            self.clear_caches()
            monitoring.restart_events()
            start = time.process_time()
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
            self.cpu_times[test] = time.process_time() - start
            filters = "".join(marker.args[0] for marker in test.iter_markers("filterwarnings"))
            self.fingerprints[test] = compute_digest(test.nodeid + filters + inspect.getsource(test.function))
        monitoring.set_events(monitoring.COVERAGE_ID, 0)
        self.clear_caches()

    def clear_caches(self):
        for module in self.modules.values():
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()

    def select_tests(self, mutant, passed, kill_counts):
        """Order the untried tests of the mutated lines by CPU time, favouring those that killed similar mutants."""
        first, last = mutant.lines
        tests = set().union(*(self.tests_by_line[mutant.path, line] for line in range(first, last + 1)))
        own_file = f"test_{Path(mutant.path).name}"
        if not mutant.name:  # a test can read a constant without executing a line of its module
            tests |= {test for test in self.cpu_times if test.path.name == own_file}
        ordered = sorted(
            (test for test in tests if self.fingerprints[test] not in passed),
            key=lambda test: (
                (self.cpu_times[test] + 0.01) / (1 + 10 * kill_counts[test] + 4 * (test.path.name == own_file))
            ),
        )
        total_time = 0.0
        return [test for test in ordered if (total_time := total_time + self.cpu_times[test]) <= self.time_budget]

    def run_forked(self, mutant, tests):
        """Run `tests` in a child. Return the status, and the index of the last test started, or -1."""
        read_end, write_end = os.pipe()
        if (process_id := os.fork()) == 0:
            try:
                self.run_child(mutant, tests, write_end)
            finally:
                os._exit(2)
        os.close(write_end)
        with os.fdopen(read_end, "rb") as pipe:
            started_count = len(pipe.read())
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        for directory in Path("pytest").iterdir():
            shutil.rmtree(directory, ignore_errors=True)
        if exit_code == 2 and (mutant is None or mutant.name):  # a constant that raises would fail the import
            pytest.exit(f"cannot apply {mutant and mutant.id}", returncode=2)
        statuses = {0: "survived", -signal.SIGPROF: "timeout", -signal.SIGALRM: "timeout"}
        return statuses.get(exit_code, "killed"), started_count - 1

    def run_child(self, mutant, tests, progress_descriptor):
        self.is_child = True
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        if mutant:
            apply_mutant(mutant)
        for test in tests:
            os.write(progress_descriptor, b".")
            cpu_limit = 1 + 5 * self.cpu_times[test]
            signal.setitimer(signal.ITIMER_PROF, cpu_limit)
            signal.setitimer(signal.ITIMER_REAL, 20 * cpu_limit)  # a deadlock uses no CPU time
            test.ihook.pytest_runtest_protocol(item=test, nextitem=None)
        os._exit(0)


def print_report(target, statuses):
    """Print the counts and the mutants that need a reader. Return the kill rate."""
    for mutant, status in statuses:
        if status in ("survived", "timeout"):
            print(f"{status} {mutant.path}:{mutant.lines[0]} {mutant.id}\n    original: {mutant.original_line}")
    counts = Counter(status for _, status in statuses)
    kill_rate = (counts["killed"] + counts["timeout"]) / (len(statuses) - counts["equivalent"])
    summary = ", ".join(f"{counts[status]} {status}" for status in ("killed", "timeout", "equivalent", "survived"))
    print(f"{target}: {len(statuses)} mutants: {summary}. Killed or timed out: {kill_rate:.1%} of the non-equivalent.")
    return kill_rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--time-budget", type=float, default=float("inf"), help="CPU seconds of tests per mutant")
    arguments = parser.parse_args()
    source_pattern, test_paths = TARGETS[arguments.target]
    CACHE_DIRECTORY.mkdir(exist_ok=True)
    results_path = CACHE_DIRECTORY / f"{arguments.target}.jsonl"
    results_path.touch()
    results = {result["key"]: result for result in map(json.loads, results_path.read_text().splitlines())}
    groups = tomllib.loads((ROOT / ".ci" / "mutation_equivalents.toml").read_text()).get("group", [])
    equivalent_ids = {mutant_id for group in groups for mutant_id in group["mutants"]}

    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # a mutant may write to a relative path or under the home directory
        os.environ.update(HOME=directory, XDG_STATE_HOME=directory, OMP_NUM_THREADS="1")
        Path("setup.cfg").write_text("[mutmut]\nsource_paths = source\n")
        paths = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(source_pattern))
        mutants = [mutant for path in paths for mutant in load_mutants(path)]
        pending = [mutant for mutant in mutants if mutant.id not in equivalent_ids]
        plugin = MutationPlugin(pending, results, results_path, arguments.time_budget)
        options = [
            "-qq",
            "--disable-warnings",
            "-pno:cacheprovider",
            "--basetemp=pytest",
            "-k",
            f"not ({EXCLUDED_TESTS})",
        ]
        if exit_code := pytest.main([*options, *(str(ROOT / path) for path in test_paths)], plugins=[plugin]):
            return exit_code

    statuses = [(mutant, results.get(mutant.key, {}).get("status", "survived")) for mutant in mutants]
    statuses = [
        (mutant, "equivalent" if status == "survived" and mutant.id in equivalent_ids else status)
        for mutant, status in statuses
    ]
    return int(print_report(arguments.target, statuses) < MIN_KILL_RATE)


if __name__ == "__main__":
    sys.exit(main())
