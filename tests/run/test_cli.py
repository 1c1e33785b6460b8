import io
import re
import sys
from pathlib import Path

import pytest
import yaml

from adactflow.cli.main import main
from tests.commands import start_command
from tests.helpers import run_python

pytestmark = pytest.mark.usefixtures("fast_run")


def test_print_config_shows_all_flags_and_starts_no_run(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", "-c", "table", "--print_config", "--model.activation", "saaf"])
    assert exit_info.value.code == 0
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["model"]["optimizer"], settings["model"]["activation"]) == ("anneal", "saaf")
    assert settings["data"]["init_args"]["path"] is None
    assert not Path("runs").exists()


def test_data_help_describes_arguments_of_data_class(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--data.help", "Table"])
    assert "--data.target" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["fit", "test", "compare"])
def test_help_fits_one_screen_and_names_existing_options(cli, capsys, command):
    short_help = cli(command, "--help").out
    assert len(short_help.splitlines()) <= 24
    assert max(map(len, short_help.splitlines())) <= 80
    assert "--data.path" in short_help
    with pytest.raises(SystemExit):
        cli(command, "--help-all")
    full_help = capsys.readouterr().out
    flags = set(re.findall(r"--(?!data\.)[\w.]+", short_help.replace("_args.lr", "_args")))
    assert [flag for flag in flags if flag not in full_help] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fti", "did you mean fit"),
        ("fit", "a config such as digits"),
        ("fit --data.path t.csv --data.target y", "a config such as table"),
        ("test --config digits", "set ckpt_path"),
        ("fit --config digits --data.batch_size 1", "raise data.batch_size"),
        ("fit --config digits --model.where blok1", "block1.2"),
        ("fit --config digits --model.backbone_args.blocks 4", "1, 2 or 3"),
        ("fit --config digits --trainer.default_root_dir file/runs", "Cannot create a run dir"),
    ],
)
def test_usage_error_prints_one_line_and_exits_with_status_2(cli, command, message):
    Path("file").touch()
    assert message in cli(command, status=2).err


def test_plugins_and_help_do_not_import_torch():
    script = """
import sys
from adactflow.cli.main import main
main(["plugins"])
main(["fit", "--help"])
try:
    main(["predict", "--help"])
except SystemExit:
    print("torch" in sys.modules)
"""
    lines = run_python("-c", script).stdout.splitlines()
    assert ["adact", "adactflow"] in [line.split() for line in lines]
    assert lines[-1] == "False"


def test_closed_pipe_exits_without_traceback():
    process = start_command("plugins")
    process.stdout.close()
    assert process.stderr.read() == "adactflow: Stopped by a closed pipe.\n"
    assert process.wait() == 141


def test_characters_outside_console_encoding_are_escaped(table, monkeypatch):
    table.write_text(table.read_text().replace("price", "\u4fa1\u683c"), "utf-8")
    console = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    command = (
        "fit -c table --data.path houses.csv --data.target 3 --model.backbone_args.members 2 "
        "--trainer.max_epochs 1 --trainer.enable_model_summary true"
    )
    assert main(command.split()) == 0
    assert b"Target: \\u4fa1" in console.buffer.getvalue()
