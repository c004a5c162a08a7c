// Number and date formatting, shared by the report and the playground. A date is a number of days since 1970-01-01.

const byId = (id) => document.getElementById(id);

/** Milliseconds per day. */
const DAY = 86400000;

/** Format a number. As in the text summary, values under 10,000 have no thousands separator, so years print as years. */
function format(value, significantDigits = 4) {
  if (!Number.isFinite(value)) return "∞";
  const magnitude = Math.abs(value);
  const isScientific = magnitude !== 0 && (magnitude < 1e-4 || magnitude >= 1e12);
  const options = { maximumSignificantDigits: significantDigits, useGrouping: magnitude >= 1e4 };
  // Adding 0 converts -0 to 0.
  const text = isScientific ? value.toExponential(significantDigits - 1) : (value + 0).toLocaleString("en", options);
  return text.replace(/^-/, "−");
}

/** Format a date as the first `length` characters of its ISO 8601 timestamp. */
function formatDays(days, length = 10) {
  return new Date(days * DAY).toISOString().slice(0, length);
}

/** Return the smallest number of the form 1, 2 or 5 times a power of ten that is at least `minStep`. */
function roundStep(minStep) {
  const powerOfTen = 10 ** Math.floor(Math.log10(minStep));
  return [1, 2, 5, 10].map((multiplier) => multiplier * powerOfTen).find((step) => step >= minStep);
}
