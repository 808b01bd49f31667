import pytest

from vecmask.api.checks import check
from vecmask.config.flags import StudyConfig
from vecmask.config.request import read_request
from vecmask.config.run_config import RunConfig
from vecmask.tuning.jobs import Job
from vecmask.tuning.ray_executor import Resources

CPU_NODE, GPU_NODE = {"CPU": 16}, {"CPU": 4, "GPU": 1}


def asked(device, nodes, needs_gpu=False, share=None, **job):
    resources = Resources(StudyConfig(gpus_per_job=share), 8, device)
    request = resources.request(Job(RunConfig(device=device), None, **job), nodes, needs_gpu)
    return request.cpus, request.gpus, request.job.config.device, request.job.gpu


def test_a_job_reserves_a_gpu_only_if_it_will_train_on_one():
    both = [CPU_NODE, GPU_NODE]
    assert asked("auto", [CPU_NODE]) == (8, 0, "cpu", "none")
    assert asked("auto", both) == (8, 0, "cpu", "on request")
    assert asked("auto", both, needs_gpu=True) == (4, 1, "auto", "reserved")
    assert asked("cuda:0", both, share=0.25) == (4, 0.25, "cuda:0", "reserved")
    assert asked("cuda", both, baselines_on=(0,)) == (8, 0, "cpu", "none")
    assert asked("cpu", both) == (8, 0, "cpu", "none")


def test_a_lost_gpu_node_is_waited_for_aloud():
    resources, job = Resources(StudyConfig(), 1, "auto"), Job(RunConfig(), None)
    resources.request(job, [GPU_NODE])
    assert resources.request(job, [CPU_NODE]).job.gpu == "on request"
    assert "wait until one joins" in resources.request(job, [CPU_NODE], needs_gpu=True).note


@pytest.mark.parametrize(
    ("device", "share", "n_jobs"), [("cpu", None, 20), ("cuda", None, 1), ("cuda", 0.3, 3), ("cuda", 0.1, 4)]
)
def test_as_many_jobs_run_as_the_nodes_have_room_for(device, share, n_jobs):
    flags = StudyConfig(n_jobs=-1, gpus_per_job=share)
    assert Resources(flags, 1, device).n_jobs([CPU_NODE, GPU_NODE]) == n_jobs


@pytest.mark.parametrize(
    ("flags", "code", "where"),
    [
        ({"device": "cuda:1"}, "conflict", "--device"),
        ({"device": "gpu"}, "not-a-choice", "--device"),
        ({"gpus_per_job": 2}, "invalid-value", "--gpus-per-job"),
        ({"gpus_per_job": 0}, "invalid-value", "--gpus-per-job"),
        ({"gpus_per_job": 0.5, "device": "cpu"}, "no-effect", "--gpus-per-job"),
        ({"gpus_per_job": 0.5, "executor": "local", "ray_address": None}, "no-effect", "--gpus-per-job"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_once_before_ray_is_reached(flags, code, where):
    sweep = {"grid": {"gamma": [0.9, 0.99]}, "executor": "ray", "ray_address": "127.0.0.1:1"}
    problems = check(read_request(sweep | flags)).found("problems")
    assert [(problem.code, problem.where) for problem in problems] == [(code, where)]
