// Formats numbers and times.

export const number = (value) => value.toLocaleString("en");

export const dollars = (value) =>
  value.toLocaleString("en", { style: "currency", currency: "USD", maximumFractionDigits: value < 1 ? 6 : 2 });

export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];

export function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= size * 0.9995) ?? ["ms", 0.001];
  const value = Math.max(0, seconds) / size;
  return `${number(value < 10 && size >= 1 ? Math.round(value * 10) / 10 : Math.round(value))} ${unit}`;
}

export function ago(time) {
  const seconds = Date.now() / 1000 - time;
  const [unit, size] = UNITS.find(([, size]) => seconds >= size) ?? [];
  return size > 1 ? `${Math.floor(seconds / size)} ${unit}` : "now";
}

export const moment = (time) =>
  new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
