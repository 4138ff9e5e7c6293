import shutil

from conftest import ROOT, ask, report, serving, wait_until

EXAMPLE = ROOT / "deploy" / "command"


def test_the_example_provider_scales_from_zero_and_back(tmp_path):
    shutil.copy(EXAMPLE / "provider.py", tmp_path)
    (tmp_path / "models.toml").write_text((EXAMPLE / "models.toml").read_text().replace('"30s"', '"1s"'))
    with serving(tmp_path) as base_url:
        assert ask(base_url).startswith("cloud-")
        wait_until(lambda: not report(tmp_path, "audit")["machines"])
    assert not list((tmp_path / "machines").glob("*.json"))
