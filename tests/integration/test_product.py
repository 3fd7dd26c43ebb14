"""End-to-end tests: no network access, bounded memory, and the examples in the README and the tutorial."""

import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import pytest
from PIL import Image

from ecam_export import REFERENCE_WEIGHTS
from helpers.support import REPOSITORY_ROOT, run_python, write_video

pytestmark = pytest.mark.slow
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@requires_linux
@pytest.mark.skipif(not shutil.which("strace"), reason="there is no strace")
def test_export_predict_and_review_open_no_connection(frame, tmp_path):
    """System calls are traced, so native libraries count. The last line proves that a connection would be seen."""
    write_video(tmp_path / "a.mp4", [frame] * 3)
    code = f"""
import socket
from ecam_cli import main
assert not main(["export", {str(REFERENCE_WEIGHTS)!r}, "--out", "m.onnx"])
for backend in ("openvino", "onnxruntime"):
    assert not main(["predict", "m.onnx", "a.mp4", "--overlay", "o", "--backend", backend])
assert not main(["review", "m.onnx", "a.mp4", "--out", "r.html"])
with socket.create_server(("127.0.0.1", 0)) as server: socket.create_connection(server.getsockname()).close()
"""
    environment = {name: value for name, value in os.environ.items() if name != "CI" and "TELEMETRY" not in name}
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", "trace"]
    subprocess.run([*trace, sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True, timeout=300)
    (connection,) = [line for line in (tmp_path / "trace").read_text().splitlines() if "AF_INET" in line]
    assert "127.0.0.1" in connection


@requires_linux
def test_oversized_input_is_rejected_within_memory_and_cpu_limits(tmp_path):
    (tmp_path / "rows.csv").write_text("path,label\n" + "a.png,x\n" * 1_100_000)
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge.png")
    for name in ("huge.onnx", "huge.csv"):
        with (tmp_path / name).open("wb") as file:
            file.truncate(8 << 30)
    code = """
import resource
from pathlib import Path
import ecam
from ecam.manifests.listing import read_rows
resource.setrlimit(resource.RLIMIT_DATA, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
readers = {"rows.csv": read_rows, "huge.csv": read_rows, "huge.png": ecam.read_image, "huge.onnx": ecam.Classifier}
for name, read in readers.items():
    try:
        read(Path(name))
    except ecam.EcamError as error:
        print(error)
"""
    lines = run_python("-c", code, cwd=tmp_path, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}).stdout.splitlines()
    assert ["limit" in line for line in lines] == [True] * 4


def test_cpu_examples_print_their_results(model, weights_path, frame, tmp_path):
    Image.fromarray(frame).save(tmp_path / "a.png")
    examples = REPOSITORY_ROOT / "runtime/examples"
    assert (
        "of 9 frames dropped"
        in run_python(examples / "capture_loop.py", model, write_video(tmp_path / "a.mp4", [frame] * 9)).stdout
    )
    assert "heatmap on" in run_python(examples / "pytorch_host.py", weights_path, tmp_path / "a.png").stdout


def test_readme_commands_and_code_run(run_cli, frame, tmp_path, monkeypatch, builder):
    from ecam.imaging.synthetic import write_synthetic_dataset

    readme = (REPOSITORY_ROOT / "README.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ecam_training.fitting.recipes.Recipe.compute_step_count", lambda *_: 2)
    for name in ("data", "new"):
        manifest = write_synthetic_dataset(tmp_path / name, 10, 1)
        manifest.write_text(manifest.read_text().replace("lesion", "malignant"))
    write_video(tmp_path / "case.mp4", [frame] * 5)
    Image.fromarray(frame).save("frame.png")
    commands = re.findall(r"^ecam (.*)", "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL)), re.MULTILINE)
    assert len(commands) >= 6
    for command in commands:
        status, _, errors = run_cli(*shlex.split(command, comments=True))
        assert status == 0, (command, errors)
    (code,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(code, names := {})
    assert names["prediction"].score is not None


def test_tutorial_code_trains_exports_and_predicts(tmp_path, monkeypatch, builder):
    monkeypatch.chdir(tmp_path)
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/tutorial.md").read_text(), re.DOTALL)),
        names := {},
    )
    assert names["prediction"].label == "lesion"
    assert names["study"].report.metrics["pooled"]["auc"] > 0.8
    assert len(names["tuned"].tables["comparison"]) == 12
    assert names["engine"].path.stat().st_size > 1e6
    assert all("<table>" in names[name]._repr_html_() for name in ("study", "before", "onnx", "engine"))


@requires_linux
def test_highly_compressed_files_are_read_in_under_400_mb(tmp_path):
    import openpyxl
    import pydicom

    workbook = openpyxl.Workbook()
    workbook.active.append(["path", "label"])
    for row_number in range(2, 4002):
        workbook.active.cell(row_number, 1, f"{row_number}.png")
        workbook.active.cell(row_number, 2, "a")
        workbook.active.cell(row_number, 16_384).number_format = "0.0"
    workbook.save(tmp_path / "wide.xlsx")
    shutil.copy(tmp_path / "wide.xlsx", tmp_path / "packed.xlsx")
    with zipfile.ZipFile(tmp_path / "packed.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", bytes(50 << 20))
    (tmp_path / "rows.csv").write_text("path,label\n" + "frames/000001.png,pólipo\n" * 1_000_001, "cp1252")

    dataset = pydicom.Dataset()
    dataset.update(
        {"SOPClassUID": pydicom.uid.VLEndoscopicImageStorage, "SOPInstanceUID": "1.2", "NumberOfFrames": 600}
    )
    dataset.update({"Rows": 1024, "Columns": 1024, "SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2"})
    dataset.update({"BitsAllocated": 8, "BitsStored": 8, "PixelRepresentation": 0})
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    dataset.save_as(tmp_path / "header", enforce_file_format=True)
    content = (tmp_path / "header").read_bytes()
    end = 144 + int.from_bytes(content[140:144], "little")
    for name, element in {"frames.dcm": (0x7FE0, 0x10), "private.dcm": (0x7777, 0x10)}.items():
        deflater = zlib.compressobj(1, wbits=-15)
        start = zlib.decompress(content[end:], -15) + struct.pack("<HH4sI", *element, b"OB", 600 << 20)
        parts = [content[:end], *map(deflater.compress, [start, *[bytes(1 << 20)] * 600]), deflater.flush()]
        (tmp_path / name).write_bytes(b"".join(parts))
    code = """
import re
from pathlib import Path
import ecam
from ecam.manifests.listing import read_rows
for name in ("wide.xlsx", "packed.xlsx", "rows.csv", "frames.dcm", "private.dcm"):
    try:
        print(sum(1 for _ in (ecam.read_frames(name) if "dcm" in name else read_rows(Path(name))[0])))
    except ecam.EcamError as error:
        print("limit" in str(error))
print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    *results, peak_kb = run_python("-c", code, cwd=tmp_path).stdout.split()
    assert results == ["4000", "True", "True", "600", "True"]
    assert int(peak_kb) < 400_000
