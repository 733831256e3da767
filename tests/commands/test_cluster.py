"""The launchers, and two nodes that share nothing but an S3 server on this machine."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import fsspec
import psutil
import pyarrow.parquet as pq
import pytest
import yaml
from graphs import PYTHON, QUICK, finish, flags, random_graph, start, wait_for

from benchmarks.network import two_nodes

LAUNCH = Path(__file__).parents[2] / "launch"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def network():
    """Two nodes as (command prefix, address, interface): in namespaces, if we may make them."""
    with ExitStack() as stack:
        try:
            nodes = stack.enter_context(two_nodes())
        except (OSError, subprocess.CalledProcessError):
            nodes = [([], "127.0.0.1", "lo")] * 2
        yield nodes


def test_two_nodes_train_from_s3_and_export_to_it(tmp_path):
    port, meeting = free_port(), free_port()
    with network() as nodes:
        inside, host, _ = nodes[0]
        secrets = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy")
        environment = {
            k: v for k, v in os.environ.items() if "proxy" not in k.lower() and "AWS" not in k
        }
        environment |= secrets | {"AWS_EC2_METADATA_DISABLED": "true"}
        environment |= {"AWS_ENDPOINT_URL": f"http://{host}:{port}"}

        def python(code):
            prelude = "import fsspec, socket; s3 = fsspec.filesystem('s3')\n"
            return finish(start(*inside, sys.executable, "-c", prelude + code, env=environment))

        def on_both(*command):
            agents = []
            for index, (prefix, address, interface) in enumerate(nodes):
                (home := tmp_path / f"node{index}").mkdir(exist_ok=True)
                job = {
                    "HEAD": host,
                    "PORT": str(meeting),
                    "NODES": "2",
                    "WORKERS": "1",
                    "RESTARTS": "0",
                }
                # The namespaces share a host name, so torchrun is told who is who.
                job |= {"PET_LOCAL_ADDR": address, "PET_RDZV_CONF": f"is_host={int(index == 0)}"}
                job |= {"GLOO_SOCKET_IFNAME": interface, "TMPDIR": str(home), "PATH": PATH}
                agents.append(start(*prefix, *command, env=environment | job, cwd=home))
            return [finish(agent) for agent in agents]

        log = tmp_path / "s3.log"
        with log.open("w") as file:
            serve = *inside, sys.executable, "-m", "moto.server", "-H", host, "-p", str(port)
            server = subprocess.Popen(serve, stderr=file, stdout=file, env=environment)
        try:
            wait_for(lambda: "Running on" in log.read_text(), server)
            text = "".join("\t".join(triple) + "\n" for triple in random_graph(61, 4, 900))
            python(f"s3.mkdir('graphs'); s3.pipe('graphs/edges.tsv', {text.encode()!r})")
            train = "s3://graphs/edges.tsv", "--out", "s3://graphs/run", *flags(**QUICK)
            assert "workers 2" in "".join(err for _, err in on_both(LAUNCH / "node.sh", *train))
            torchrun = (
                "torchrun",
                "--nnodes=2",
                "--rdzv-backend=c10d",
                f"--rdzv-endpoint={host}:{meeting}",
            )
            export = "export", "s3://graphs/run", "--out", "s3://graphs/export"
            on_both(
                Path(sys.executable).with_name(torchrun[0]), *torchrun[1:], "-m", "distkge", *export
            )
            resume = *PYTHON, "train", *train, "--epochs", 3
            assert "resuming in epoch 3" in finish(start(*inside, *resume, env=environment))[1]
            python(
                f"s3.get('graphs/export', '{tmp_path}/export', recursive=True)\n"
                "assert len(s3.ls('graphs/run/snapshots')) in (1, 2)"
            )
        finally:
            server.kill()
            server.wait()
    assert len(fsspec.filesystem("file").ls(tmp_path / "export/entities")) == 4
    assert len(set(pq.read_table(tmp_path / "export/entities")["name"].to_pylist())) == 61


def test_the_local_launcher_restarts_a_killed_worker(graph, tmp_path):
    options = flags(**{**QUICK, "epochs": 15, "batch_size": 32}, checkpoint_seconds=0, patience=0)
    environment = {**os.environ, "WORKERS": "2", "PATH": PATH}
    job = start(LAUNCH / "local.sh", graph, "--out", tmp_path / "run", *options, env=environment)
    wait_for((tmp_path / "run/checkpoint.json").exists, job)
    psutil.Process(job.pid).children(recursive=True)[-1].kill()
    assert "resuming" in finish(job)[1]
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 15


def test_a_mistake_is_not_tried_again(graph, tmp_path):
    environment = {**os.environ, "WORKERS": "2", "PATH": PATH}
    job = start(LAUNCH / "local.sh", graph, "--out", tmp_path, "--dim", 0, env=environment)
    assert 1 <= finish(job, 2)[1].count("error: --dim must be at least 1") <= 2


class Nodes:
    """Agents of one job on loopback, each with one worker."""

    def __init__(self, graph, folder, nodes):
        self._folder, self.agents = folder, []
        options = flags(**{**QUICK, "epochs": 10**6}, eval_every=0, checkpoint_seconds=1)
        self._command = LAUNCH / "node.sh", graph, "--out", folder / "run", *options
        job = {"HEAD": "127.0.0.1", "PORT": str(free_port()), "NODES": nodes, "WORKERS": "1"}
        job |= {"PET_RDZV_CONF": "last_call_timeout=1,keep_alive_interval=2", "RESTARTS": "9"}
        job |= {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1", "PATH": PATH}
        self._environment = os.environ | job

    def add(self):
        index = {"JOB_COMPLETION_INDEX": str(len(self.agents))}
        with (self._folder / "log").open("a") as log:
            command = list(map(str, self._command))
            self.agents.append(psutil.Popen(command, env=self._environment | index, stderr=log))

    def kill(self, agent):
        for process in [*agent.children(recursive=True), agent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        agent.wait()

    def wait_for_training(self, workers, resumed):
        """Until a new attempt with so many workers has saved."""
        log, saved = self._folder / "log", self._folder / "run/checkpoint.json"
        seen = len(log.read_text())
        attempt = f"workers {workers},.*" + "resuming.*" * resumed + "edges/s"
        wait_for(lambda: re.search(attempt, log.read_text()[seen:], re.DOTALL), self.agents[0])
        wait_for(saved.exists, self.agents[0])

    def close(self):
        for agent in self.agents:
            if agent.poll() is None:
                self.kill(agent)


def test_a_killed_node_is_replaced(graph, tmp_path):
    with closing(Nodes(graph, tmp_path, "2")) as nodes:
        nodes.add(), nodes.add()
        nodes.wait_for_training(2, resumed=False)
        nodes.kill(nodes.agents[1])
        nodes.add()
        nodes.wait_for_training(2, resumed=True)


def test_an_elastic_job_grows_and_shrinks(graph, tmp_path):
    with closing(Nodes(graph, tmp_path, "2:4")) as nodes:
        nodes.add(), nodes.add()
        nodes.wait_for_training(2, resumed=False)
        nodes.add()
        nodes.wait_for_training(3, resumed=True)
        nodes.kill(nodes.agents[1])
        nodes.wait_for_training(2, resumed=True)


def test_the_slurm_script_passes_its_job_to_torchrun(tmp_path):
    programs = {
        "scontrol": "printf 'gpu7\\ngpu8\\n'",
        "srun": 'shift 2; exec "$@"',
        "torchrun": 'printf "%s|" "$PET_RDZV_CONF" "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_NODELIST": "gpu[7-8]", "JOB_NUM_NODES": "2", "JOB_ID": "42", "CPUS_ON_NODE": "8"}
    job |= {"NODEID": "0"}
    environment = {f"SLURM_{k}": v for k, v in job.items()} | {"PATH": f"{tmp_path}:{PATH}"}
    out, _ = finish(start(LAUNCH / "slurm.sbatch", "my data", env=environment, cwd=LAUNCH.parent))
    assert out.startswith("read_timeout=600,is_host=1|110|")
    assert "#SBATCH --mem 0" in (LAUNCH / "slurm.sbatch").read_text()
    assert "--nnodes|2|" in out and out.endswith(
        "gpu7:29400|--rdzv-id|42|-m|distkge|train|my data|"
    )


def test_the_kubernetes_job_finds_its_first_pod():
    service, job = yaml.safe_load_all((LAUNCH / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    values = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
    assert pod["subdomain"] == service["metadata"]["name"]
    assert values["HEAD"] == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    (rule,) = job["spec"]["podFailurePolicy"]["rules"]
    assert (rule["action"], rule["onExitCodes"]["values"]) == ("FailJob", [2])
    assert pod["terminationGracePeriodSeconds"] > 110
    assert int(values["NODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]


@pytest.mark.parametrize("script", ["local.sh", "node.sh", "slurm.sbatch"])
def test_the_scripts_pass_shellcheck(script):
    assert finish(start(Path(sys.executable).with_name("shellcheck"), LAUNCH / script))[0] == ""
