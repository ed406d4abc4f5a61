import json
from itertools import product
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from vwgate.cli import main

SHIPPED = Path(__file__).parents[2] / "deploy/policies.yaml"


def printed(*flags):
    result = CliRunner().invoke(main, ["policies", *flags], env={"KUBECONFIG": "/no/such/file"})
    assert result.exit_code == 0, result.output
    return result.stdout_bytes


@pytest.mark.parametrize("flags", [[], ["-o", "yaml"]], ids=["default", "yaml"])
def test_the_shipped_file_is_what_the_command_prints(flags):
    assert printed(*flags) == SHIPPED.read_bytes(), "vwgate policies > deploy/policies.yaml"


def test_json_is_a_list_of_the_same_objects():
    items = list(yaml.safe_load_all(printed()))
    assert json.loads(printed("-o", "json")) == {"apiVersion": "v1", "kind": "List", "items": items}


def test_on_call_may_read_each_of_them_as_doctor_does():
    roles = {role["metadata"]["name"]: role for role in yaml.safe_load_all(SHIPPED.with_name("roles.yaml").read_text())}
    readable = {
        (resource, name)
        for rule in roles["vwgate-on-call"]["rules"]
        for resource in rule.get("resources", ())
        for name in rule.get("resourceNames", ())
        if "get" in rule["verbs"]
    }
    names = {item["metadata"]["name"] for item in yaml.safe_load_all(printed())}
    assert readable == set(product(["validatingadmissionpolicies", "validatingadmissionpolicybindings"], names))


def test_each_policy_fails_closed_and_is_followed_by_its_binding():
    items = list(yaml.safe_load_all(printed()))
    assert [item["metadata"]["name"] for item in items] == ["vwgate-workspaces"] * 2 + ["vwgate-workspacetypes"] * 2
    assert all(item["metadata"]["labels"] == {"vwgate/policy": "true"} for item in items)
    for policy, binding in zip(items[::2], items[1::2], strict=True):
        assert policy["spec"]["failurePolicy"] == "Fail"
        assert binding["spec"] == {"policyName": policy["metadata"]["name"], "validationActions": ["Deny"]}
