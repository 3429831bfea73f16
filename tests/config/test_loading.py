import subprocess
import sys

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra

from graphopt.config.export import winner_yaml
from graphopt.config.loading import load_optimizer_config, load_run_config
from graphopt.config.schema import redact
from graphopt.errors import ConfigError

EXPERIMENT = """\
defaults:
  - override /workload: many_features
cluster:
  ps: 3
passes:
  fuse_transfers:
    max_bytes: 77
    min_tensors: 5
"""

MISTAKES = {
    "passes.fuse_transfers.max_byte=1": "did you mean 'passes.fuse_transfers.max_bytes'",
    "+passes.fuse_transfers.max_byte=1": "did you mean 'passes.fuse_transfers.max_bytes'",
    "++passes.nope.enabled=false": "unknown key 'passes.nope'; choose from assign_streams",
    "max_bytes=1": "did you mean 'passes.fuse_transfers.max_bytes'",
    "+misspelled.key=1": "unknown key 'misspelled'",
    "pipeline=[fuse_transfer]": "unknown pass 'fuse_transfer'",
    "pipeline=fuse_transfers": "pipeline must be a list",
    "passes.fuse_transfers=false": "passes.fuse_transfers is a section",
    "passes.fuse_transfers.max_bytes=-1": "max_bytes must be at least 0",
    "passes.fuse_transfers.max_bytes=big": "passes.fuse_transfers.max_bytes: Value 'big'",
    "passes.fuse_transfers.max_bytes=null": "passes.fuse_transfers.max_bytes",
    "passes.fuse_transfers.max_bytes=[1]": "passes.fuse_transfers.max_bytes",
    "passes.fuse_transfers.max_bytes=${nope}": "nope",
    "passes.fuse_transfers.max_bytes=1,2": "sweep",
    "~passes.fuse_transfers.max_bytes": "max_bytes needs a value",
    "pipeline=[a,": "cannot read 'pipeline=[a,'",
    "criteo": "write key=value",
    "experiment=shard_swep": "did you mean 'shard_sweep'",
    "experiment=absent.yaml": "cannot read absent.yaml",
}


@pytest.mark.parametrize("load", [load_optimizer_config, load_run_config])
@pytest.mark.parametrize(("word", "cause"), MISTAKES.items())
def test_a_mistake_gets_one_line_that_names_it(load, word, cause):
    with pytest.raises(ConfigError) as raised:
        load([word])
    assert cause in str(raised.value)
    assert "\n" not in str(raised.value)


def test_the_library_and_the_command_read_words_alike():
    words = [
        "pipeline=[fuse_transfers, push_down]",
        "++passes.fuse_transfers.max_bytes=65_536",
        "passes.fuse_transfers.bucket_bytes=${passes.fuse_transfers.max_bytes}",
        "passes.coalesce_control={enabled: false}",
        "passes.assign_streams.trace=mes données (2).json",
    ]
    library, command = load_optimizer_config(words), load_run_config(words)
    assert (library.pipeline, library.passes) == (command.pipeline, command.passes)
    assert library.passes.fuse_transfers.bucket_bytes == 65536
    assert not library.passes.coalesce_control.enabled
    assert library.passes.assign_streams.trace == "mes données (2).json"


def test_an_experiment_file_as_windows_saves_it_loads_everywhere(tmp_path):
    path = tmp_path / "my best (é).yaml"
    path.write_bytes(EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig"))
    word = "passes.fuse_transfers.min_tensors=9"
    command = load_run_config([word, f"experiment={path}"])
    assert (command.workload.name, command.cluster.ps) == ("many_features", 3)
    for config in (
        command,
        load_optimizer_config([word, f"experiment={path}"]),
        load_optimizer_config([word], config=path),
        load_optimizer_config(config=command),
    ):
        packing = config.passes.fuse_transfers
        assert (packing.max_bytes, packing.min_tensors) == (77, 9)


def test_experiments_in_the_current_folder_go_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/best.yaml").write_text(EXPERIMENT)
    for load in (load_optimizer_config, load_run_config):
        assert load(["+experiment=best"]).passes.fuse_transfers.max_bytes == 77


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no settings"),
        (b"3", "holds no settings"),
        (b"- a", "holds no settings"),
        (b"passes: {a", "not valid YAML"),
        (b"\xff\xfe", "cannot read"),
        (b"pases: {}", "did you mean 'passes'"),
        (b"defaults: [other]", "only the command can follow"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content, cause):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        load_optimizer_config(config=tmp_path / "bad.yaml")


def test_the_library_refuses_what_it_would_ignore():
    with pytest.raises(ConfigError, match="only to the command"):
        load_optimizer_config(["cluster.ps=4"])
    with pytest.raises(ConfigError, match="must be a list"):
        load_optimizer_config("pipeline=[]")


def test_one_call_leaves_no_trace_in_the_next():
    load_optimizer_config(["passes.push_down.enabled=false"]).pipeline.clear()
    fresh = load_optimizer_config()
    assert fresh.passes.push_down.enabled
    assert fresh.pipeline


def test_the_library_leaves_the_callers_hydra_alone(tmp_path):
    (tmp_path / "app.yaml").write_text("rate: 1")
    with initialize_config_dir(str(tmp_path), version_base=None):
        before = GlobalHydra.instance().hydra, str(ConfigStore.instance().repo)
        load_optimizer_config(["experiment=control_sweep", "passes.push_down.enabled=false"])
        assert (GlobalHydra.instance().hydra, str(ConfigStore.instance().repo)) == before
        assert compose("app", ["rate=2"]) == {"rate": 2}


def test_the_defaults_load_without_heavy_imports():
    program = (
        "import sys; from graphopt.config.loading import load_optimizer_config as load; load();"
        "sys.exit(bool({'hydra', 'tensorflow', 'mlflow'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_workload_has_its_own_keys():
    words = ["workload=python", "workload.factory=m:f", "+workload.args.scale=10"]
    assert load_run_config(words).workload.args == {"scale": 10}
    with pytest.raises(ConfigError, match=r"unknown key 'workload\.towers'"):
        load_run_config(["+workload.towers=2"])
    with pytest.raises(ConfigError, match=r"workload\.path needs workload=file"):
        load_run_config(["workload.path=model.pb"])
    with pytest.raises(ConfigError, match="unknown workload 'crite'; did you mean 'criteo'"):
        load_run_config(["workload=crite"])


def test_credentials_are_taken_out_of_uris():
    assert redact("postgresql://me:p@ss@db/runs") == "postgresql://***@db/runs"
    assert redact("mysql://db/runs?user=a&password=b") == "mysql://db/runs?user=a&password=***"
    assert redact("sqlite:///me@home/mlflow.db") == "sqlite:///me@home/mlflow.db"


@pytest.mark.parametrize("key", ["output", "dump", "experiment"])
def test_a_bucket_is_not_taken_for_a_local_folder(key):
    with pytest.raises(ConfigError, match=r"on this machine, not gs://bucket/a\.yaml"):
        load_run_config([f"{key}='gs://bucket/a.yaml'"])


@pytest.mark.parametrize(("later_keys", "ps"), [("", None), ("prepare: []", 2)])
def test_the_default_that_0_2_0_stored_deals_out_no_file(tmp_path, later_keys, ps):
    stored = "defaults: [override /workload: file]\nworkload: {name: file, path: a.pb}\n"
    (tmp_path / "config.yaml").write_text(f"{stored}cluster: {{ps: 2}}\n{later_keys}")
    assert load_run_config([f"experiment='{tmp_path}/config.yaml'"]).cluster.ps == ps


def test_a_winner_has_every_setting_of_the_rewrite(tmp_path):
    (tmp_path / "best.yaml").write_text(winner_yaml(load_run_config(["bind_variables=false"]), []))
    assert not load_optimizer_config(config=tmp_path / "best.yaml").bind_variables
