"""Undefended training and both recipes, each simulated on all of the training speech.

python -m tests.measurements.all_speech RECOMMENDATION_FOLDER
"""

import sys
from dataclasses import replace

import fedasr
from experiments.studies.recommend.costs import share_kept
from experiments.studies.recommend.search import Search
from experiments.studies.recommend.study import prepare_study
from fedasr.hardware.machine import keep_freed_memory
from fedasr.options.studies import RecommendConfig
from server.engines.local import LocalEngine
from server.federation.runtime import runtime_for


def main(folder):
    result = fedasr.Result.load(folder)
    study = prepare_study(config := RecommendConfig(**result.config))
    utterances = sum(map(len, study.split.training))
    whole = RecommendConfig(**result.config | {"simulated_updates": utterances})
    with runtime_for(config, LocalEngine(config.clients)) as runtime:
        # The search is in the store.
        search, larger = (Search(replace(study, config=each), runtime) for each in (config, whole))
        wide, narrow = search.candidates()
        summed = search.tuned(search.best(wide))
        recipes = {"secure sum": summed, "local DP": search.untrusting([summed, *narrow])}
        untrained = search.pricing.untrained(study.split.test)
        plain = larger.errors(search.undefended(), larger.size.clients, study.split.test)
        print(f"undefended, on {utterances} utterances: WER {plain.rate:.1%}", flush=True)
        for name, recipe in recipes.items():
            errors = larger.errors(recipe, larger.size.clients, study.split.test)
            share, interval = share_kept(errors, plain, untrained)
            print(f"{name}: WER {errors.rate:.1%}, {share:.0%} of the gain, {interval}", flush=True)


if __name__ == "__main__":
    keep_freed_memory()
    main(*sys.argv[1:])
