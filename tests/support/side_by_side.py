"""Runs a module's slow tests at the same time, so that one wait for a delay or a sweep serves them all."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import wraps


def side_by_side(body):
    """Marks a test that disturbs no other. It may use parameters, and fixtures of module or session scope."""

    @wraps(body)
    def test(request, outcomes, **_):
        outcomes[request.node].result()

    own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in ("request", "outcomes")]
    test.__signature__ = inspect.Signature([*inspect.signature(body).parameters.values(), *own])
    test.body = body
    return test


def run_marked_tests(request):
    """A finished Future for each marked test of the module that pytest has selected."""
    calls = {}
    for item in request.session.items:
        if item.module is request.module and hasattr(item.function, "body"):
            given = item.callspec.params if hasattr(item, "callspec") else {}
            names = inspect.signature(item.function.body).parameters
            calls[item] = {name: given[name] if name in given else request.getfixturevalue(name) for name in names}
    with ThreadPoolExecutor(len(calls)) as threads:
        return {item: threads.submit(item.function.body, **arguments) for item, arguments in calls.items()}
