// Shows what models and tools are streaming, under the chain that it belongs to.
//
// An event only changes a stream's buffer. The page is drawn at intervals, however many events come.

import { $, el, put } from "./dom.js";
import { counted } from "./format.js";
import { appendText, paragraph, replaceText } from "./paragraph.js";
import { withAutoScroll } from "./scroll.js";

const KINDS = {
  reasoning: { role: "note", label: "reasoning", appends: true },
  progress: { role: "assistant", label: "so far", appends: true },
  partial_output: { role: "assistant", label: "output so far" },
  tool_progress: { role: "result", label: "progress" },
};
export const PROGRESS_KINDS = Object.keys(KINDS);

const MAX_SHOWN = 100_000; // characters of each stream
const INTERVAL = 50; // ms between drawings

const tasks = new Map(); // {path, key, attempt, streams} by task, with a stream for each kind of event
let flows = null; // the flows whose streams are shown, by path, or null for all
let drawTimer = null;

export function showProgress(kind, { value, key, attempt, path }) {
  const id = JSON.stringify([path, key]);
  if (tasks.get(id)?.attempt !== attempt) {
    removeProgress(id);
    tasks.set(id, { path, key, attempt, streams: {} });
  }
  const stream = (tasks.get(id).streams[kind] ??= { unseen: "", length: 0, dropped: 0 });
  if (KINDS[kind].appends && typeof value === "string") stream.unseen += value;
  else Object.assign(stream, { unseen: "", replacement: { value } });
  drawTimer ??= setTimeout(draw, INTERVAL);
}

// Each of `shown` has a flow's `path`, the `child` that its streams are labelled with, and its running `tools` by key.
export function showStreamsOf(shown) {
  flows = shown && new Map(shown.map((flow) => [JSON.stringify(flow.path), flow]));
  draw();
}

function draw() {
  clearTimeout(drawTimer);
  drawTimer = null;
  withAutoScroll(() => {
    for (const { path, key, streams } of tasks.values()) {
      const flow = flows ? flows.get(JSON.stringify(path)) : { child: path.join("/"), tools: [] };
      for (const [kind, stream] of Object.entries(streams)) {
        if (!flow) stream.node?.remove();
        else drawStream(stream, KINDS[kind], [flow.child, new Map(flow.tools).get(key) ?? key]);
      }
    }
  });
}

function drawStream(stream, { role, label }, names) {
  stream.node ??= el(`article.message.${role}`, el("h3"), paragraph(""));
  const [heading, text] = stream.node.children;
  if (!stream.node.isConnected) $("progress").append(stream.node);
  if (stream.replacement) {
    const { value } = stream.replacement;
    const whole = typeof value === "string" ? value : JSON.stringify(value);
    replaceText(text, whole.slice(0, MAX_SHOWN));
    Object.assign(stream, { replacement: null, length: Math.min(whole.length, MAX_SHOWN), dropped: Math.max(0, whole.length - MAX_SHOWN) });
  }
  if (stream.unseen) appendText(text, stream.unseen);
  [stream.length, stream.unseen] = [stream.length + stream.unseen.length, ""];
  while (stream.length > MAX_SHOWN) {
    const { length } = text.removeChild(text.firstChild).textContent;
    [stream.length, stream.dropped] = [stream.length - length, stream.dropped + length];
  }
  const title = [...names, label, stream.dropped && `${counted(stream.dropped, "character")} not shown`].filter(Boolean).join(", ");
  if (heading.textContent !== title) heading.textContent = title;
}

function removeProgress(id) {
  for (const { node } of Object.values(tasks.get(id)?.streams ?? {})) node?.remove();
  tasks.delete(id);
}

// Removes a task's progress when a step brings its result.
export function endProgress({ updates }) {
  for (const { event, path } of updates.filter((item) => item.kind === "transition")) {
    removeProgress(JSON.stringify([path, /^(?:Done|Failed)\((.*)\)$/s.exec(event)?.[1]]));
  }
}

export function clearProgress() {
  tasks.clear();
  put($("progress"));
}
