"""The recipe that trusts no server, in fleets larger than the one that it was chosen for.

python -m tests.measurements.larger_fleets RECOMMENDATION_FOLDER 4 16
"""

import sys
from dataclasses import replace

import fedasr
from experiments.studies.recommend.search import Search
from experiments.studies.recommend.study import prepare_study
from fedasr.hardware.machine import keep_freed_memory
from fedasr.options.studies import RecommendConfig
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for


def main(folder, *factors):
    result = fedasr.Result.load(folder)
    study = prepare_study(config := RecommendConfig(**result.config))
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        # The search is in the store.
        search = Search(study, runtime)
        chosen = search.untrusting(search.best(search.candidates()))
        for factor in map(float, factors):
            larger = replace(chosen, deployment=chosen.deployment.scaled(factor))
            wer = search.errors(larger, search.size, study.split.test).rate
            share = (result.wer_untrained - wer) / result.undefended.gain
            print(f"{larger.deployment}: WER {wer:.1%}, {share:.0%} of the gain", flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    main(*sys.argv[1:])
