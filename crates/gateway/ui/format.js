// Numbers and times, for people.

const CENTS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD" });
const FRACTIONS = new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @type {Record<string, string>} */
export const TIER_TONES = { reserved: "used", spot: "teal", "on-demand": "amber" };

/**
 * Whole cents, or three significant digits of an amount under a dollar.
 * @param {number | null | undefined} usd
 */
export function dollars(usd) {
  if (usd === null || usd === undefined) return "–";
  const [cents, fraction] = [CENTS.format(usd), FRACTIONS.format(usd)];
  return usd < 1 && fraction.length > cents.length ? fraction : cents;
}

/** @param {number} number */
export const count = (number) => COMPACT.format(number);

/**
 * It is never 100% before the whole is reached.
 * @param {number} share
 */
export const percent = (share) => `${Math.min(Math.round(share * 100), share < 1 ? 99 : Infinity)}%`;

/**
 * @param {number} number
 * @param {string} noun
 */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const unit = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), BYTE_UNITS.length - 1);
  return `${Number((size / 1024 ** unit).toPrecision(3))} ${BYTE_UNITS[unit]}`;
}

/**
 * In the reader's own time zone, and no finer than `seconds`.
 * @param {string} time
 * @param {number} seconds
 */
export function clock(time, seconds) {
  /** @type {Intl.DateTimeFormatOptions} */
  const day = seconds > 3600 || seconds === 0 ? { month: "short", day: "numeric" } : {};
  const second = seconds < 60 ? "2-digit" : undefined;
  return new Date(time).toLocaleString("en-US", { ...day, hour: "2-digit", minute: "2-digit", second, hourCycle: "h23" });
}

/** @param {number} seconds */
export function step(seconds) {
  const [size, unit] = seconds >= 3600 ? [3600, "hour"] : seconds >= 60 ? [60, "minute"] : [1, "second"];
  return seconds === size ? unit : plural(seconds / size, unit);
}
