"""Prepares, measures and checks the contenders of one cell."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from flashcore import _hooks

from . import contenders, fp8, timing
from .cells import Contender
from .checking import GradientReference, Reference
from .contenders import Call
from .inputs import Inputs, make_inputs
from .problem import Problem
from .report import Record
from .score_checking import reference_for


class Heat:
    """Each contender enters, is sampled if it could enter, and then has a result."""

    def __init__(self, method: str, device: torch.device, l2_bytes: int) -> None:
        self._method, self._device, self._l2_bytes = method, device, l2_bytes
        self._inputs: dict[Problem, list[Inputs]] = {}
        self._references: dict[Problem, Reference | GradientReference] = {}
        self._results: dict[str, Record] = {}
        self._meters: dict[str, timing.Meter] = {}
        # A graph does not keep its inputs alive; these do.
        self._calls: dict[str, list[Call]] = {}

    def enter(self, contender: Contender) -> bool:
        """Gets a contender ready to be sampled, or records why it cannot be."""
        name, problem = contender.name, contender.problem
        self._results[name] = {
            "against": contender.against,
            "forced": bool(contender.kernel or contender.backward_kernel),
            "peer": contender.is_peer,
            "seconds": {},
        }
        with self._spending(name, "preparing"):
            if problem not in self._inputs:
                self._inputs[problem] = make_inputs(problem, self._device, self._l2_bytes)
            try:
                self._meters[name] = self._meter(contender)
            except Exception as error:
                is_refusal = contender.is_peer or isinstance(error, NotImplementedError)
                self._results[name]["refused" if is_refusal else "failed"] = str(error)
            _blame_for_any_fault(name)
        return name in self._meters

    def sample(self, name: str) -> float:
        with self._spending(name, "timing"):
            return self._meters[name].sample()

    def result(self, contender: Contender, median: float | None) -> Record:
        """The figures, if the contender was sampled, and the verdict on what it computed then."""
        name, problem = contender.name, contender.problem
        if median is None:
            return self._results[name]
        with self._spending(name, "checking"):
            if problem not in self._references:
                self._references[problem] = reference_for(problem, self._inputs[problem][-1])
            meter = self._meters[name]
            computed = [contenders.in_layout_of_q(contender, tensor) for tensor in meter.out]
            error, bound = self._references[problem].judge(*computed)
        if contender.is_peer and problem.multiplies_in_fp8:
            bound = fp8.PEER_BOUND
        return self._results[name] | _figures(problem, meter.field, median) | _verdict(error, bound)

    def _meter(self, contender: Contender) -> timing.Meter:
        calls = [contenders.make_call(contender, each) for each in self._inputs[contender.problem]]
        self._calls[contender.name] = calls
        torch.cuda.synchronize()
        meter = timing.METERS[self._method]
        is_captured = issubclass(meter, timing.GraphMeter)
        with torch.cuda.stream(timing.capture_stream() if is_captured else None):
            self._results[contender.name] |= _observe(contender, calls[0])
            return meter(calls, partial(contenders.selecting, contender))

    @contextmanager
    def _spending(self, name: str, phase: str) -> Iterator[None]:
        seconds, start = self._results[name]["seconds"], time.perf_counter()
        yield
        seconds[phase] = round(seconds.get(phase, 0) + time.perf_counter() - start, 4)


def on_gpu(method: str) -> Heat:
    # PyTorch explains at length why each back end that was switched off is not used.
    warnings.simplefilter("ignore", UserWarning)
    return Heat(method, torch.device("cuda", 0), torch.cuda.get_device_properties(0).L2_cache_size)


def _observe(contender: Contender, call: Call) -> Record:
    """Which of FlashCore's kernels a call launches, and how much memory it borrows."""
    with contenders.selecting(contender), _hooks.recording_kernels() as kernels:
        _, extra = timing.with_extra_bytes(call)
    if contender.is_peer and kernels:
        raise NotImplementedError(f"this is a stand-in, which runs FlashCore's {kernels[0]}")
    memory = {"extra_bytes": extra, "extra_over_inputs": extra / contender.problem.input_bytes}
    return memory if contender.is_peer else {"kernels": list(kernels), **memory}


def _blame_for_any_fault(name: str) -> None:
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        raise RuntimeError(f"{name} faulted: {error}") from error


def _figures(problem: Problem, field: str, value: float) -> Record:
    figures = {field: value}
    if field == "us":
        figures["tflops"] = problem.flops / value / 1e6
        if problem.reads_cache:
            figures["terabytes_per_s"] = problem.cache_bytes / value / 1e6
    return figures


def _verdict(error: float, bound: float) -> Record:
    if not math.isfinite(error):
        return {"failed": "the output is not finite"}
    verdict: Record = {"error": error, "error_bound": bound}
    if error > bound:
        verdict["failed"] = f"the error is {error:.2g}, over the bound of {bound:.2g}"
    return verdict
