"""The manual's Python examples run, and its links lead somewhere."""

import re
from functools import partial

import pytest
import torch
import torch.distributed as dist

from flashcore import _hooks
from manual import CHECKOUT, FENCE, examples, pages, run_examples
from oracle import DEVICE

WITH_A_MODEL = ["docs/switching.md", "docs/transformers.md"]
# test_score_functions.py builds the kernels that its page needs, and runs it.
SPECIAL = [*WITH_A_MODEL, "docs/distributed.md", "docs/score-functions.md"]

pytestmark = pytest.mark.skipif(not pages(), reason="needs the checkout")


@pytest.mark.parametrize("page", [p for p in pages() if examples(p) and p not in SPECIAL])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@pytest.mark.usefixtures("_the_simulator_counts_as_a_gpu")
@pytest.mark.parametrize("page", WITH_A_MODEL)
def test_the_examples_run_on_a_tiny_model(page, tmp_path):
    from tiny_models import DECODER, transformers

    config = transformers.Qwen3Config(**DECODER | {"vocab_size": 1000})
    transformers.Qwen3ForCausalLM(config).save_pretrained(tmp_path)
    with _hooks.recording_kernels() as kernels:
        names = run_examples(page, {"Qwen/Qwen3-0.6B": str(tmp_path)})
        kernels.clear()
        names["model"](torch.ones(1, 3, dtype=torch.long, device=DEVICE))
    assert len(kernels) == config.num_hidden_layers


def test_the_examples_run_on_one_rank(tmp_path, monkeypatch):
    alone = {"init_method": f"file://{tmp_path}/store", "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", partial(dist.init_process_group, **alone))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    try:
        run_examples("docs/distributed.md", {"131072": "128"})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    """Those of the headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_resolves():
    links = [
        (page, link)
        for page in pages()
        for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose(CHECKOUT / page))
    ]
    assert links
    assert [(page, link) for page, link in links if not resolves(CHECKOUT / page, link)] == []


def test_the_readme_links_to_every_page():
    readme = prose(CHECKOUT / "README.md")
    assert [p for p in pages() if p.startswith("docs/") and f"]({p})" not in readme] == []
