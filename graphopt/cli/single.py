"""One run, from a checked config to the table on the screen and the record."""

from hydra.core.hydra_config import HydraConfig

from graphopt.cli import terminal, work
from graphopt.cli.space import run_name
from graphopt.config.composer import CONFIG_NAME, Composer
from graphopt.config.run import RunConfig
from graphopt.experiment.explain import explain
from graphopt.tracking.record import Record
from graphopt.tracking.store import Store


def run_single(composer: Composer, config: RunConfig) -> None:
    store = work.open_store(config)

    def job(_: object) -> Exception | None:
        try:
            with work.starting_folder():
                _run(config, store)
        except Exception as error:  # raised through Hydra, it would print every override
            return error
        return None

    with work.hydra_jobs():
        error = composer.hydra.run(CONFIG_NAME, job, composer.words).return_value
    if error:
        raise error


def _run(config: RunConfig, store: Store | None) -> None:
    name = run_name(config, HydraConfig.get().overrides.task)
    with Record(work.job_folder(), store, name, {}) as record:
        record.save_config(config)
        record.upload()  # which tries MLflow's artifact store
        record.raise_problems()  # nothing is lost by stopping now
        with terminal.progress_bar() as progress:
            result = work.measure(config, record, progress)
        explanation = explain(result, config)
        try:
            terminal.show_result(result, explanation)
        finally:  # a closed pipe must not cost the record
            record.save_result(result, explanation, config)
        record.upload()
        terminal.show_places(record, result.output)
        record.raise_problems()
    record.raise_problems()  # the store may fail as the run is closed
