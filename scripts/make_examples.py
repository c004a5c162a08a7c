"""Generate the synthetic example datasets that ship with the package. Run from the project root."""

from pathlib import Path

import numpy as np
import polars as pl

OUTPUT_DIRECTORY = Path("src/fitline/examples")
HEADER_COMMENT = "# Synthetic data for trying fitline"
SEED = 7


def generate_snowfall(rng: np.random.Generator, row_count: int = 24) -> dict[str, np.ndarray]:
    degrees = rng.uniform(-14, 1, row_count).round(1)
    snowfall = (2.5 - 0.5 * degrees + rng.normal(0, 0.8, row_count)).round(1)
    return {"degrees": degrees, "snowfall": snowfall}


def generate_cities(rng: np.random.Generator, row_count: int = 30) -> dict[str, np.ndarray]:
    population = rng.integers(40, 900, row_count) * 1000
    area = (35 + population * 4e-4 + rng.normal(0, 22, row_count)).round()
    return {"population": population, "area": area}


def generate_advertising(rng: np.random.Generator, row_count: int = 60) -> dict[str, np.ndarray]:
    tv = rng.uniform(5, 300, row_count).round()
    radio = rng.uniform(0, 50, row_count).round()
    newspaper = (0.6 * radio + rng.uniform(0, 40, row_count)).round()
    sales = (3 + 0.05 * tv + 0.15 * radio + rng.normal(0, 1.2, row_count)).round(1)
    return {"tv": tv, "radio": radio, "newspaper": newspaper, "sales": sales}


def generate_houses(rng: np.random.Generator, row_count: int = 400) -> dict[str, np.ndarray]:
    zone_names = np.array(["centre", "harbour", "rural", "suburb"])
    zone_effects = np.array([0.25, 0.1, -0.15, 0])
    area = rng.lognormal(4.8, 0.3, row_count).round()
    age = rng.integers(0, 90, row_count)
    zone_codes = rng.integers(0, len(zone_names), row_count)
    rooms = (area / 30 + rng.normal(0, 0.8, row_count)).round().clip(1)
    garden = (area * rng.lognormal(0.5, 0.4, row_count)).round()
    is_garden_missing = rng.random(row_count) < 0.06
    mean_log_price = 8.6 + 0.8 * np.log(area) - 0.003 * age + 2e-4 * garden + zone_effects[zone_codes]
    return {
        "id": np.arange(1, row_count + 1),
        "area": area,
        "rooms": rooms,
        "age": age,
        "garden": np.where(is_garden_missing, np.nan, garden),
        "zone": zone_names[zone_codes],
        "price": np.exp(mean_log_price + rng.normal(0, 0.09, row_count)).round(-2),
    }


GENERATORS = {
    "snowfall": generate_snowfall,
    "cities": generate_cities,
    "advertising": generate_advertising,
    "houses": generate_houses,
}


def is_integer_valued(column: pl.Series) -> bool:
    return column.dtype.is_float() and (column == column.round()).all()


def main() -> None:
    for name, generate_columns in GENERATORS.items():
        frame = pl.DataFrame(generate_columns(np.random.default_rng(SEED))).fill_nan(None)
        integer_dtypes = {column.name: pl.Int64 for column in frame if is_integer_valued(column)}
        csv_text = frame.cast(integer_dtypes).write_csv()
        (OUTPUT_DIRECTORY / f"{name}.csv").write_text(f"{HEADER_COMMENT}\n{csv_text}")


if __name__ == "__main__":
    main()
