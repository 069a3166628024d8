"""Real training frameworks, each with a hang that is ended and named, and with a healthy run."""

import importlib.util
import sys
import textwrap

import pytest
from harness.jobs import SHORT
from harness.namespaces import Island, needs_namespaces
from harness.sidecars import BIN, RUN, UNCHANGED, Launch

PYTHON = sys.executable
both = pytest.mark.parametrize("hang", ["", "1"], ids=["healthy", "hang"])
CALLBACK_ONLY = [*RUN[:-1], "--no-auto", "--"]
FRAMEWORK = """
    import os, time, torch, torch.distributed as dist
    LONG = 3 * float(os.environ["MESHDOG_TIMEOUT_STALL"])

    def maybe_hang(step):
        if os.environ["HANG"] and step == 4 and dist.get_rank() == 1:
            time.sleep(3600)

    def pause_on_one_rank():
        if not os.environ["HANG"] and dist.get_rank() == 0:
            time.sleep(LONG)
"""


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}, from the `launchers` extra")


@needs("lightning")
@both
def test_lightning_with_idle_pauses_in_validation_and_checkpoints(folder, hang):
    script = textwrap.dedent(FRAMEWORK) + textwrap.dedent("""
        import lightning
        from watchdog.integrations.lightning import MeshdogCallback

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
            def training_step(self, batch, index):
                maybe_hang(index)
                time.sleep(0.1)
                return self.layer(batch).sum()
            def validation_step(self, batch, index):
                pause_on_one_rank()
            def on_save_checkpoint(self, checkpoint):
                pause_on_one_rank()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, max_epochs=1, num_sanity_val_steps=0, callbacks=[MeshdogCallback()], **quiet
        )
        trainer.fit(Model(), *(torch.utils.data.DataLoader(torch.ones(count, 2)) for count in (12, 2)))
        open(f"finished-{trainer.global_rank}", "w").close()
    """)
    Launch(folder, script, HANG=hang).start(*CALLBACK_ONLY, PYTHON, "train.py").assert_outcome(2)


@needs("transformers", "accelerate")
@both
def test_the_transformers_trainer_through_accelerate_with_idle_pauses(folder, hang):
    script = textwrap.dedent(FRAMEWORK) + textwrap.dedent("""
        import transformers
        from watchdog.integrations.transformers import MeshdogCallback

        class Model(torch.nn.Linear):
            def forward(self, x, labels=None):
                maybe_hang(trainer.state.global_step) if self.training else pause_on_one_rank()
                time.sleep(0.1)
                return {"loss": super().forward(x).sum()}

        class Trainer(transformers.Trainer):
            def _save_checkpoint(self, *arguments, **options):
                pause_on_one_rank()
                super()._save_checkpoint(*arguments, **options)

        options = transformers.TrainingArguments(
            "out", use_cpu=True, max_steps=8, eval_strategy="steps", eval_steps=8, save_steps=8, disable_tqdm=True
        )
        data = [{"x": torch.ones(2), "labels": torch.ones(1)}] * 8
        trainer = Trainer(Model(2, 2), options, train_dataset=data, eval_dataset=data, callbacks=[MeshdogCallback()])
        trainer.train()
        open(f"finished-{dist.get_rank()}", "w").close()
        dist.destroy_process_group()
    """)
    launch = Launch(folder, script, HANG=hang, HF_HUB_OFFLINE=1)
    # --multi_gpu is how Accelerate is made to start processes, on CPUs too.
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={launch.port}"]
    launch.start(*CALLBACK_ONLY, BIN / "accelerate", "launch", *flags, "train.py").assert_outcome(2)


RESUMED = """
    import os, sys, time, torch, watchdog

    def skip_what_was_trained():
        time.sleep(3 * float(os.environ["MESHDOG_TIMEOUT_BUSY"]))
        open("skipped", "w").close()

    def hang_once_resumed():
        if os.path.exists("skipped"):
            time.sleep(3600)
"""
RESUMES = {
    "transformers": """
        import transformers
        from watchdog.integrations.transformers import MeshdogCallback

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield {"x": torch.ones(2)}
                if resumed:
                    skip_what_was_trained()
                yield from [{"x": torch.ones(2)}] * 100

        class Model(torch.nn.Linear):
            def forward(self, x):
                hang_once_resumed()
                return {"loss": super().forward(x).sum()}

        for resumed, steps in ((False, 2), (True, 4)):
            options = transformers.TrainingArguments("out", use_cpu=True, max_steps=steps, disable_tqdm=True)
            trainer = transformers.Trainer(Model(2, 2), options, train_dataset=Stream())
            if resumed:
                trainer.add_callback(MeshdogCallback())
            trainer.train(resume_from_checkpoint=resumed)
    """,
    "lightning": """
        import lightning
        from watchdog.integrations.lightning import MeshdogCallback

        class Loader(torch.utils.data.DataLoader):
            def state_dict(self):
                return {"seen": 2}
            def load_state_dict(self, state):
                skip_what_was_trained()

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
            def training_step(self, batch, index):
                hang_once_resumed()
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_steps=2, **quiet)
        trainer.fit(Model(), Loader(torch.ones(9, 2)))
        trainer.save_checkpoint("saved")
        trainer = lightning.Trainer(max_steps=4, callbacks=[MeshdogCallback()], **quiet)
        trainer.fit(Model(), Loader(torch.ones(9, 2)), ckpt_path="saved")
    """,
}


@pytest.mark.parametrize("library", [pytest.param(name, marks=needs(name)) for name in RESUMES])
def test_a_resume_outlasts_every_timeout_and_a_hang_after_it_is_still_ended(folder, library):
    script = textwrap.dedent(RESUMED) + textwrap.dedent(RESUMES[library])
    launch = Launch(folder, script, SHORT | {"startup": 4, "busy": 4}, HF_HUB_OFFLINE=1)
    assert launch.start(*CALLBACK_ONLY, PYTHON, "train.py").statuses() == [75], launch.log()
    assert (launch.folder / "skipped").exists(), launch.log()
    assert "in hang_once_resumed" in launch.log()


FLYTE = UNCHANGED + textwrap.dedent("""
    import flytekit, watchdog
    from flytekit.core.base_task import IgnoreOutputs
    from flytekitplugins.kfpytorch import Elastic

    def step_once(steps=iter(range(100))):
        step = next(steps)
        if step == 15 and os.environ.get("RAISE") and dist.get_rank() == 1:
            raise ValueError("a bad batch")
        if step > 10 and os.environ.get("RAISE"):
            time.sleep(0.1 if dist.get_rank() else 3600)  # Outside any collective, so that gloo tells it nothing.
        else:
            dist.all_reduce(torch.ones(4))
        watchdog.beat(step)

    @flytekit.task(task_config=Elastic(nnodes=2, start_method=os.environ["START"], monitor_interval=0.1))
    def fit() -> None:
        watchdog.init(daemon=True)
        dist.init_process_group("gloo")
        train(step_once)

    try:
        __name__ == "__main__" and fit()
    except IgnoreOutputs:
        pass
    except Exception as error:
        print("the task failed with", type(error).__name__, error)
        raise SystemExit(1)
""")


@needs_namespaces
@needs("flytekit")
@pytest.mark.parametrize("fault", ["none", "HANG", "RAISE"])
def test_two_flyte_elastic_tasks_with_separate_homes_and_the_key_in_a_variable(folder, fault):
    timeouts = SHORT | ({"stall": 600, "deadlock": 600, "uneven": 600} if fault == "RAISE" else {})
    shared = {"MESHDOG_KEY": "a key for this test only", "MESHDOG_JOB": None, "MESHDOG_BIND": None, fault: "1"}
    launch = Launch(folder, FLYTE, timeouts, **shared, PET_NNODES=2, PET_RDZV_ENDPOINT="pod:29400")
    inside = Island(folder, "pod").inside
    for index in range(2):
        (home := launch.folder / f"home{index}").mkdir()
        launch.start(
            *inside, PYTHON, "train.py", START="fork" if fault == "HANG" else "spawn", HOME=home, XDG_CONFIG_HOME=None
        )
    if fault == "none":
        launch.assert_finished(2)
        return
    launch.assert_ended("hang" if fault == "HANG" else "crash", [1], [1, 1])
    for index in range(2):
        failure = launch.log(index).partition("the task failed with")[2]
        assert ("FlyteRecoverableException" in failure) == (fault == "HANG")
        assert ("hung at step 19" if fault == "HANG" else "a bad batch") in failure
    assert not list(launch.folder.glob("home*/.config/meshdog"))
