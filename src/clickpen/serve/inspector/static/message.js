// Draws one message of a chain, with its calls and files.

import { el } from "./dom.js";
import { counted, number } from "./format.js";
import { paragraph } from "./paragraph.js";

const ROLES = { result: "tool result", error: "tool error", summary: "summary of earlier messages" };

// The tag on a user's message, and its colour.
const STATUSES = {
  inbox: ["in the inbox: not read yet", "waiting"],
  queued: ["queued: the model has not seen this", "waiting"],
  joining: ["joined the running turn: the model has not seen this yet", "waiting"],
  steered: ["steered the running turn", "running"],
  refused: ["refused", "failed"],
  blocked: ["blocked: not kept in the chain", "failed"],
  failed: ["not answered: not kept in the chain", "failed"],
  cancelled: ["cancelled: not kept in the chain", "other"],
  interrupted: ["interrupted: not kept in the chain", "other"],
  dropped: ["dropped: the run ended first", "failed"],
};

// The heading over the cause of a missing answer. A turn that a person ended has only the cause.
const ENDINGS = {
  refused: "the message was refused",
  blocked: "a guard blocked the turn",
  failed: "the turn failed",
  run_failed: "the run failed",
};

const FATES = { denied: "failed", failed: "failed", "outcome unknown": "failed" };

// `fileUrl` returns the address of a file from its number.
export function message(item, fileUrl) {
  const { role, text, status, fate, parts, calls = [], files = [], extras = [] } = item;
  if (role === "ending") {
    return ENDINGS[status] ? el("article.message.error", el("h3", ENDINGS[status]), paragraph(text)) : el("p.divider", text);
  }
  const [words, colour] = STATUSES[status] ?? [];
  return el(
    `article.message.${role}.${status && status !== "steered" ? "unsent" : ""}`,
    el(
      "h3",
      item.label ?? (item.speaker || (ROLES[role] ?? role)),
      item.id && el("span", { title: item.id }, item.tool ?? item.id),
      fate && fate !== "failed" && fateTag(fate),
      words && el(`b.tag.${colour}`, words),
      parts && el("b.tag", `${counted(parts.length, "message")} sent as one: ${parts.join(" + ")}`),
    ),
    text && paragraph(text),
    calls.map(call),
    files.map((each) => file(each, fileUrl)),
    extras.map((extra) => el("span.tag", extra)),
  );
}

const fateTag = (fate) => el(`b.tag.${FATES[fate] ?? "waiting"}`, fate);

const call = ({ id, name, arguments: written, edited, fate }) =>
  el(
    "code.call",
    { title: id },
    el("b", name),
    el(edited ? "s" : "bdi", written),
    edited && el("span.edited", el("b.tag.waiting", "edited to"), el("bdi", edited)),
    fate && fateTag(fate),
  );

const fileSize = (bytes) => (bytes < 1000 ? counted(bytes, "byte") : `${number(Math.round(bytes / 1000))} kB`);

// A file's own URL is only ever text, so the page fetches nothing from elsewhere.
function file({ kind, name, type, url, number, size, picture, preview }, fileUrl) {
  if (url) return el("figure.file", el("figcaption", `${kind} at `, el("bdi", url), " (not fetched)"));
  const href = fileUrl(number);
  const unreadable = ({ target }) => target.replaceWith(el("span.hint", "The browser cannot show this image."));
  return el(
    "figure.file",
    picture && el("img", { loading: "lazy", alt: name || kind, error: unreadable, src: href }),
    el("figcaption", el("a", { href, download: name || kind }, name || kind), ` ${type}, ${fileSize(size)}`),
    preview && el("details", el("summary", "Show the text"), paragraph(preview)),
  );
}
