"""Type I error rate of each cluster-robust method at the 5% level, with few clusters of unequal size."""

import numpy as np

import fitline as fl
from benchmarks.timing import print_row, print_table_header

RUN_COUNT = 1000
SIGNIFICANCE_LEVEL = 0.05
STANDARD_ERROR_METHODS = {
    "Default": fl.Cluster("g"),
    "Sandwich": fl.Cluster("g", "sandwich"),
    "Jackknife": fl.Cluster("g", "jackknife"),
    "Wild bootstrap": fl.WildBootstrap("g", 399),
}


def generate_data(cluster_count, rng):
    """Generate independent x and y, each with intraclass correlation 0.5. Cluster sizes range from 5 to 100."""
    cluster_sizes = np.geomspace(5, 100, cluster_count).astype(int)
    cluster_ids = np.repeat(np.arange(cluster_count), cluster_sizes)

    def generate_column():
        return rng.standard_normal(cluster_count)[cluster_ids] + rng.standard_normal(len(cluster_ids))

    return {"g": cluster_ids, "x": generate_column(), "y": generate_column()}


def compute_slope_p_values(data):
    models = (fl.fit(data, "y ~ x", se=method, spread="constant") for method in STANDARD_ERROR_METHODS.values())
    return [model.coefficients()["p_value"][1] for model in models]


def main():
    print_table_header(f"Rejections of a true null in {RUN_COUNT:,} runs", "Clusters", *STANDARD_ERROR_METHODS)
    rng = np.random.default_rng(0)
    for cluster_count in (5, 10, 30):
        p_values = np.array([compute_slope_p_values(generate_data(cluster_count, rng)) for _ in range(RUN_COUNT)])
        rejection_rates = np.mean(p_values < SIGNIFICANCE_LEVEL, axis=0)
        print_row(cluster_count, *(f"{rate:.1%}" for rate in rejection_rates))
