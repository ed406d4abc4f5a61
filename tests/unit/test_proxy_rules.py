from urllib.parse import urlsplit

import pytest

from proxy.client.proxy_rules import ProxyRules

PROXY = "http://proxy.invalid:3128"

EXEMPTIONS = [
    ("kcp.example", "", False),
    ("localhost:6443", "", True),
    ("127.8.8.8", "", True),
    ("[::1]", "", True),
    ("[::ffff:127.0.0.1]", "", True),
    ("kcp.example", "a, * ,b", True),
    ("10.1.2.3", "*", True),
    ("kcp.example", ",, ,:443,.", False),
    ("kcp.example", "example", True),
    ("KCP.example", " other , kcp.EXAMPLE ", True),
    ("notkcp.example", "kcp.example", False),
    ("kcp.example", ".kcp.example", False),
    ("a.kcp.example", ".kcp.example", True),
    ("kcp.example", "*.kcp.example", False),
    ("a.kcp.example", "*.kcp.example", True),
    ("kcp.example", "kcp.example:443", True),
    ("kcp.example:6443", "kcp.example:443", False),
    ("kcp.example", "https://kcp.example", False),
    ("kcp.example", "other kcp.example", False),
    ("kcp.example", "0.0.0.0/0", False),
    ("10.1.2.3:6443", "10.0.0.0/8", True),
    ("10.1.2.3", "10.9.9.9/8", True),
    ("11.1.2.3", "10.0.0.0/8", False),
    ("10.1.2.3", "10.0.0.0/33", False),
    ("10.1.2.3", "10.0.0.0/255.0.0.0", False),
    ("10.1.2.3", "10.*", False),
    ("10.1.2.3", "2.3", False),
    ("10.1.2.3:6443", "10.1.2.3", True),
    ("10.1.2.3:6443", "10.1.2.3:6443", True),
    ("10.1.2.3:6443", "10.1.2.3:443", False),
    ("[::ffff:10.1.2.3]", "10.0.0.0/8", True),
    ("[fd00::1]", "fd00::/8", True),
    ("[fd00::1]", "10.0.0.0/8", False),
    ("[fd00::1]", "fd00:0::1", True),
    ("[fd00::1]:6443", "[fd00::1]:6443", True),
    ("[fd00::1]:6443", "[fd00::1]:443", False),
]


@pytest.mark.parametrize(("server", "no_proxy", "direct"), EXEMPTIONS)
def test_no_proxy(server, no_proxy, direct):
    rules = ProxyRules.read("", {"HTTPS_PROXY": PROXY, "NO_PROXY": no_proxy})
    assert rules.proxy_for(urlsplit(f"https://{server}/clusters/root")) == ("" if direct else PROXY)


@pytest.mark.parametrize(
    ("scheme", "environment", "chosen"),
    [
        pytest.param("https", {"HTTPS_PROXY": PROXY, "https_proxy": "other"}, PROXY, id="capitals-first"),
        pytest.param("https", {"HTTPS_PROXY": "", "https_proxy": PROXY}, PROXY, id="empty-is-unset"),
        pytest.param("https", {"HTTPS_PROXY": "proxy.invalid:3128"}, PROXY, id="no-scheme"),
        pytest.param("https", {"HTTP_PROXY": PROXY, "ALL_PROXY": PROXY}, "", id="another-scheme-s"),
        pytest.param("http", {"HTTP_PROXY": PROXY, "HTTPS_PROXY": "other"}, PROXY, id="plain-http"),
        pytest.param("https", {"HTTPS_PROXY": PROXY, "no_proxy": "example"}, "", id="no_proxy"),
    ],
)
def test_which_variable_counts(scheme, environment, chosen):
    assert ProxyRules.read("", environment).proxy_for(urlsplit(f"{scheme}://kcp.example")) == chosen
