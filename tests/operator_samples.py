"""Makes cases from PyTorch's databases of operators and modules, and holds front ends to eager.

A case is a module and its arguments. A route runs cases in one program, and returns what could be
seen of each afterwards: results, arguments, buffers, and weights after a step of gradient descent.
"""

import copy
import random
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn

import abele
import poptorch
from abele.errors import CaptureError
from abele.ir.graph import map_tensors, tensors_of

RATE = 8.0
TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.complex32: 4e-3}
TOLERANCES |= {torch.float64: 1e-9, torch.complex128: 1e-9}
FLOAT32_TOLERANCE = 1e-4
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool, torch.complex64]


class Case(NamedTuple):
    name: str
    check: str
    module: nn.Module
    arguments: list
    description: str
    arbitrary: bool = False
    """Its values are random or uninitialised, so only shapes and dtypes are compared."""


class Call(nn.Module):
    """Calls `function` as the sample does, on other tensors."""

    def __init__(self, function, args, kwargs):
        super().__init__()
        self.function = function
        self.fill = lambda tensors: map_tensors(partial(next, iter(tensors)), (args, kwargs))

    def forward(self, *tensors):
        args, kwargs = self.fill(tensors)
        result = self.function(*args, **kwargs)
        if isinstance(result, bool | int | float | complex):
            return [torch.tensor(result)]
        return list(tensors_of(result))


class Overwriting(Call):
    """Then overwrites the results, which changes whatever shares their memory."""

    def forward(self, *tensors):
        results = super().forward(*tensors)
        values = [result.clone() for result in results]
        for number, result in enumerate(results):
            result.fill_(number % 2 + 1)
        return values + results


class WritingThrough(Call):
    """Gives an in-place function a view, and returns the whole as well."""

    def forward(self, first, *others):
        whole = torch.stack([first, first])
        return [*super().forward(whole[1], *others), whole]


@cache
def databases():
    """Every operator and module by name. Importing them takes seconds."""
    from torch.testing._internal import common_methods_invocations as operators
    from torch.testing._internal.common_modules import module_db

    # The entries for random operators would otherwise set the seed inside the step.
    operators.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return {op.full_name: op for op in operators.op_db} | {info.name: info for info in module_db}


def cases_of(name, rounds=1):
    """For each round, a sample for each check: those on which eager succeeds."""
    info, rng = databases()[name], random.Random(name)
    torch.manual_seed(rng.getrandbits(32))
    draw = _module_cases if hasattr(info, "module_cls") else _operator_cases
    for number in range(rounds):
        for case in draw(name, info, rng, number):
            if number and rng.random() < 0.5:
                case = case._replace(arguments=list(map(_column_major, case.arguments)))
                case = case._replace(description=f"{case.description}, column-major")
            state = torch.get_rng_state()
            try:
                eagerly([case])
            except Exception:
                continue
            drew = not torch.equal(state, torch.get_rng_state())
            yield case._replace(arbitrary=drew or "empty" in name)


def _operator_cases(name, op, rng, number):
    supported = op.supported_dtypes("cpu")
    differentiable = op.supported_backward_dtypes("cpu") if op.supports_autograd else ()
    checks = [
        ("gradients", Call, op.op, [x for x in FLOATS if x in differentiable]),
        ("aliasing", Overwriting, op.op, [x for x in DTYPES if x in supported]),
        ("in place", WritingThrough, op.inplace_variant, [x for x in DTYPES if x in supported]),
    ]
    for check, caller, function, dtypes in checks:
        if function is None or not dtypes:
            continue
        dtype = dtypes[0] if number == 0 else rng.choice(dtypes)
        samples = islice(op.sample_inputs_func(op, "cpu", dtype, check == "gradients"), 60)
        samples = [
            ((s.input, *s.args), s.kwargs)
            for s in samples
            if check != "in place" or not s.broadcasts_input
        ]
        samples = [s for s in samples if all(x.layout == torch.strided for x in tensors_of(s))]
        if samples:
            yield _case(name, check, caller, function, *rng.choice(samples))


def _module_cases(name, info, rng, number):
    dtype = torch.float32 if number % 2 == 0 else torch.float64
    for training in (True, False)[: 1 + info.train_and_eval_differ]:
        samples = info.module_inputs_func(info, "cpu", dtype, True, training)
        sample = rng.choice([s for s in samples if s.forward_input is not None])
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        yield _case(name, "gradients", Call, module, given.args, given.kwargs)


def _case(name, check, caller, function, args, kwargs):
    shown = map_tensors(lambda x: f"{x.dtype}{list(x.shape)}", (args, kwargs))
    called = function if isinstance(function, nn.Module) else name
    arguments = list(tensors_of((args, kwargs)))
    return Case(name, check, caller(function, args, kwargs), arguments, f"{called} on {shown}")


def _column_major(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


def _fresh(tensor, scale=1):
    """A copy. Scaled copies keep a capture from getting by with the values that it saw."""
    new = tensor.detach().clone()
    if new.is_floating_point():
        new *= scale
    return new.requires_grad_(tensor.requires_grad)


def _loss(results):
    """A fixed weighting of all that has a gradient, or None."""
    terms = []
    for y in (y for results_of_one in results for y in results_of_one if y.requires_grad):
        y = y.real + y.imag / 2 if y.is_complex() else y
        terms.append((y * ((torch.arange(y.numel()) % 7 - 2).view(y.shape) / 4)).sum())
    return sum(terms) if terms else None


def _step(modules, arguments):
    results = [module(*given) for module, given in zip(modules, arguments, strict=True)]
    if (loss := _loss(results)) is not None:
        loss.backward()
    return map_tensors(lambda y: y.detach() if y.requires_grad else y, results)


def _seen(module, arguments, results):
    def stepped(x):
        return x.detach() if x.grad is None else x.detach() - RATE * x.grad

    addresses = [x.untyped_storage().data_ptr() for x in (*arguments, *results) if x.numel()]
    return {
        "result": list(results),
        "argument": list(map(stepped, arguments)),
        "weight": list(map(stepped, module.parameters())),
        "buffer": list(module.buffers()),
        "shared memory": [torch.tensor(list(map(addresses.index, addresses)))],
    }


def eagerly(cases):
    modules = [copy.deepcopy(case.module) for case in cases]
    arguments = [list(map(_fresh, case.arguments)) for case in cases]
    return list(map(_seen, modules, arguments, _step(modules, arguments)))


def through_compile(cases):
    modules = nn.ModuleList(copy.deepcopy(case.module) for case in cases)
    state, step = copy.deepcopy(modules.state_dict()), abele.compile(_step, strict=True)

    def call(scale):
        modules.load_state_dict(state)
        modules.zero_grad()
        arguments = [[_fresh(x, scale) for x in case.arguments] for case in cases]
        return arguments, step(modules, arguments)

    try:
        for _ in range(2):
            call(0.875)
    except CaptureError:
        raise
    except Exception:
        pass  # The scaled values are outside the operator's domain.
    for _ in range(4):
        before, (arguments, results) = abele.explain(step).compiled_calls, call(1)
        if abele.explain(step).compiled_calls > before:
            return list(map(_seen, modules, arguments, results))
    raise AssertionError(f"It never ran compiled. {abele.explain(step)}")


class _Model(nn.Module):
    """The arguments that need gradients are its weights, and the others are given."""

    def __init__(self, cases):
        super().__init__()
        self.parts = nn.ModuleList(copy.deepcopy(case.module) for case in cases)
        self.counts = [len(case.arguments) for case in cases]
        arguments = [_fresh(x) for case in cases for x in case.arguments]
        self.learnt = [x.requires_grad for x in arguments]
        self.weights = nn.ParameterList(x for x in arguments if x.requires_grad)

    def arguments(self, given):
        sources = iter(given), iter(self.weights)
        merged = (next(sources[learnt]) for learnt in self.learnt)
        return [list(islice(merged, count)) for count in self.counts]

    def forward(self, *given):
        results = [part(*x) for part, x in zip(self.parts, self.arguments(given), strict=True)]
        loss = _loss(results)
        return results, torch.zeros(()) if loss is None else poptorch.identity_loss(loss, "sum")


def through_poptorch(cases):
    model = _Model(cases)
    given = [_fresh(x) for case in cases for x in case.arguments if not x.requires_grad]
    trial = copy.deepcopy(model)
    if _loss(trial(*map(_fresh, given))[0]) is None:
        executor = poptorch.inferenceModel(model)
    else:
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        executor = poptorch.trainingModel(model, optimizer=optimizer)
    try:
        results, _ = executor(*given)
    finally:
        executor.destroy()
    seen = list(map(_seen, model.parts, model.arguments(given), results))
    # Its results are always copies.
    return [{key: x for key, x in each.items() if key != "shared memory"} for each in seen]


ROUTES = {"abele.compile": through_compile, "poptorch": through_poptorch}
_NARROWED = {torch.float64: torch.float32, torch.int64: torch.int32}


def difference(case, expected, found, narrows):
    """The first way in which what was `found` is not as `expected`, or None."""
    dtypes = {x.dtype for x in (*case.arguments, *expected["result"])}
    least = FLOAT32_TOLERANCE if narrows or not dtypes else 0
    coarse = [TOLERANCES.get(x, FLOAT32_TOLERANCE) for x in dtypes if x.is_floating_point]
    for kind, tensors in found.items():
        if len(tensors) != len(expected[kind]):
            return f"There are {len(tensors)} of {kind}, not {len(expected[kind])}"
        for number, (ours, theirs) in enumerate(zip(tensors, expected[kind], strict=True)):
            if narrows and kind == "result":
                if ours.dtype == torch.complex64 and theirs.dtype == torch.complex128:
                    theirs = theirs.cfloat()  # It was computed from float64.
                theirs = theirs.to(_NARROWED.get(theirs.dtype, theirs.dtype))
            if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
                forms = [f"{x.dtype}{list(x.shape)}" for x in (ours, theirs)]
                return f"{kind} {number} is {forms[0]}, not {forms[1]}"
            tolerance = max(least, *coarse, TOLERANCES.get(ours.dtype, FLOAT32_TOLERANCE))
            compared = not case.arbitrary or kind == "shared memory"
            if compared and not _close(ours, theirs, tolerance):
                shown = [x.flatten()[:6].tolist() for x in (ours, theirs)]
                return f"{kind} {number} starts {shown[0]}, and eager's {shown[1]}"
    return None


def _close(ours, theirs, tolerance):
    ours, theirs = (x.detach().to_dense() for x in (ours, theirs))
    if not (ours.is_floating_point() or ours.is_complex()) or not ours.numel():
        return torch.equal(ours, theirs)
    ours, theirs = (x.cdouble() if x.is_complex() else x.double() for x in (ours, theirs))
    typical = max(float(theirs.abs().nan_to_num(0, 0, 0).mean()), 0.1)
    return torch.allclose(ours, theirs, tolerance, tolerance * typical, equal_nan=True)


def judge(route, cases):
    """For each case, "agrees", "refused", "differs" or "fails", and the details."""
    try:
        found = ROUTES[route](cases)
    except (CaptureError, poptorch.Error) as error:
        return [("refused", str(error))] * len(cases)
    except Exception as error:
        return [("fails", repr(error))] * len(cases)
    outcomes = map(partial(difference, narrows=route == "poptorch"), cases, eagerly(cases), found)
    return [("differs", text) if text else ("agrees", "") for text in outcomes]
