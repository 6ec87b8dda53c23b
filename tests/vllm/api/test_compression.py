import pytest

from tests.helpers import get_cached_tokens, request


@pytest.mark.parametrize("method", ["salience", "entropy"])
def test_compressed_documents_are_exact_and_still_hit_the_cache(client, assert_exact, method):
    whole = client.chat(request("abcd", ctx={"excerpts": 0}))["usage"]["prompt_tokens"]
    ctx = {"keep": 0.5, "excerpts": 0, "compress": method}
    first, second = client.chat(request("abcd", ctx=ctx)), client.chat(request("dcba", "And the river?", ctx=ctx))
    assert first["ctx"]["kept"] == pytest.approx(0.5, abs=0.03) and get_cached_tokens(second) >= 256
    assert whole - first["usage"]["prompt_tokens"] == pytest.approx((1 - first["ctx"]["kept"]) * 4 * 122, abs=10)
    assert_exact(second)


def test_compression_fits_what_would_be_too_long(client, assert_exact):
    assert client.post(request(range(18))).status_code == 400
    reply = client.chat(request(range(18), ctx={"keep": 0.1, "spans": True}))
    assert [row["document_index"] for row in reply["ctx"]["spans"]] == sorted(reply["ctx"]["order"])
    assert sorted(reply["ctx"]["order"] + reply["ctx"]["dropped"]) == [*range(18)] and reply["ctx"]["kept"] < 0.12
    assert_exact(reply)
    assert client.post(request(range(200), ctx={"keep": 0.01})).json()["error"]["param"] == "ctx.keep"
