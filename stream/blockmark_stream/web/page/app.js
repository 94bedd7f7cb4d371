// The live page. Posts and ids only ever enter it as text nodes.

import { bars, curve, surprise } from "./charts.js";

const POLL_MILLISECONDS = 500;
const byId = (id) => document.getElementById(id);
const percent = (share) => `${+(share * 100).toPrecision(3)}%`;
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);

let token = sessionStorage.getItem("token");
let alpha = 1e-6;
// Until the user chooses, the page follows the newest alert.
let selection = { path: null, chosen: false, settled: false };

// A stream has an id, and a pooled update an author.
const pathOf = ({ id, author, posts }) =>
  posts === undefined ? `v1/streams/${encodeURIComponent(id)}` : `v1/authors/${encodeURIComponent(author)}`;
const nameOf = ({ id, author, posts }) => (posts === undefined ? id : `Author ${author}`);

function element(tag, className, text) {
  return Object.assign(document.createElement(tag), { className, textContent: text ?? "" });
}

// An id may have more digits than a JavaScript number holds.
const exactIds = (name, value, context) => (name === "payload" && value !== null ? (context?.source ?? value) : value);

async function request(path, options = {}) {
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(path, { ...options, headers });
  byId("login").hidden = response.status !== 401;
  const body = JSON.parse(await response.text(), exactIds);
  if (!response.ok) throw new Error(body.message);
  return body;
}

function showTraffic(buckets) {
  const seconds = buckets[1].time - buckets[0].time;
  const xLabels = [`${(buckets.length * seconds) / 60} min ago`, "now"];
  const [posts, flagged, short] = ["posts", "flagged", "too_short"].map((name) => sum(buckets, (bucket) => bucket[name]));
  const rates = buckets.map((bucket) => [(bucket.posts - bucket.flagged) / seconds, bucket.flagged / seconds]);
  bars(byId("traffic"), rates, { xLabels, smallest: 2 });
  const shares = buckets.map((bucket) => [0, bucket.flagged / (bucket.posts || 1)]);
  bars(byId("share"), shares, { xLabels, smallest: 0.01, yLabel: percent });
  const bins = buckets[0].flagged_ratios.map((_, bin) =>
    ["other_ratios", "flagged_ratios"].map((name) => sum(buckets, (bucket) => bucket[name][bin])),
  );
  bars(byId("ratios"), bins, { xLabels: ["0", "0.5", "1"], smallest: 2 });
  byId("traffic-note").textContent = `${posts.toLocaleString()} finished, ${percent(short / (posts || 1))} too short to judge`;
  byId("share-note").textContent = `${flagged.toLocaleString()} flagged, ${percent(flagged / (posts || 1))} of all`;
}

// Rows keep their place and their nodes, so that a click does not land on another stream.
function showList(list, items, cellsOf) {
  const wanted = new Map(items.map((item) => [item.update.alert_id ?? pathOf(item.update), item]));
  const rows = new Map([...list.children].map((row) => [row.dataset.key, row]));
  for (const [key, row] of rows) if (!wanted.has(key)) row.remove();
  for (const [key, item] of [...wanted].reverse()) {
    let row = rows.get(key);
    if (!row) {
      row = element("li", "");
      row.dataset.key = key;
      row.append(element("button", ""));
      row.firstChild.addEventListener("click", () => select(item.update));
      list.prepend(row);
    }
    if (row.dataset.shown !== item.update.update_id) {
      row.dataset.shown = item.update.update_id;
      row.firstChild.replaceChildren(element("span", "", nameOf(item.update)), ...cellsOf(item));
    }
    row.firstChild.setAttribute("aria-current", pathOf(item.update) === selection.path);
  }
}

function streamCells({ update }) {
  const bar = element("span", `bar ${update.verdict}`);
  bar.style.setProperty("--share", percent(Math.min(surprise(update.p_value) / surprise(alpha), 1)));
  return [bar, element("span", `verdict ${update.verdict}`, update.verdict.replace("_", " "))];
}

function alertCells({ update, time }) {
  const payload = update.payload === null ? "id unsure" : (update.label ?? `id ${update.payload}`);
  return [element("span", "", payload), element("span", "verdict", new Date(time * 1000).toLocaleTimeString())];
}

function reasonFor(result) {
  const pooled = result.posts === undefined ? "" : ` in ${result.posts} posts`;
  const evidence = `p = ${result.p_value < 0.01 ? result.p_value.toExponential(1) : result.p_value} after ${result.tokens} tokens${pooled}`;
  const payload = result.payload === null ? "The id is not certain" : `The id is ${result.payload}${result.label ? ` (${result.label})` : ""}`;
  const reason = {
    watermarked: `Marked under key ${result.key_id}: ${evidence}. ${payload}.`,
    pending: `Still arriving: ${evidence}.`,
    not_detected: `No mark under these keys: ${evidence}. That does not show that a person wrote it.`,
    too_short: `${result.tokens} tokens are too few to judge.`,
  }[result.verdict];
  return result.incomplete ? `${reason} Part of the stream never arrived.` : reason;
}

// Spans count code points, and JavaScript's strings do not.
function highlighted(text, spans) {
  const points = Array.from(text);
  const nodes = [];
  let at = 0;
  for (const [start, end] of spans) {
    nodes.push(points.slice(at, start).join(""), element("mark", "", points.slice(start, end).join("")));
    at = end;
  }
  return [...nodes, points.slice(at).join("")];
}

function showDetail(name, result, problem) {
  byId("detail-id").textContent = name;
  byId("detail-verdict").textContent = result?.verdict.replace("_", " ") ?? "";
  byId("detail-verdict").className = `verdict ${result?.verdict ?? ""}`;
  byId("detail-reason").textContent = result ? reasonFor(result) : problem;
  byId("detail-body").hidden = !result;
  if (!result) return;
  curve(byId("curve"), result.history, alpha);
  byId("detail-blocks-note").textContent = `${result.blocks_matched} of ${result.blocks} blocks match`;
  byId("detail-blocks").replaceChildren(...[...result.block_map].map((bit) => element("span", bit === "1" ? "block marked" : "block")));
  const absent = element("span", "note", result.spans.length ? `Marked: ${result.spans.map((span) => span.join("–")).join(", ")}` : "Text is shown only for a post that is flagged by itself.");
  byId("detail-text").replaceChildren(...(result.text ? highlighted(result.text, result.spans) : [absent]));
}

async function refreshDetail() {
  const asked = selection;
  if (asked.path === null || asked.settled) return;
  const result = await request(asked.path).catch((error) => error);
  if (asked !== selection) return;
  if (result instanceof Error) return showDetail(asked.name, null, result.message);
  asked.settled = result.final || (result.posts !== undefined && !asked.chosen);
  showDetail(asked.name, result);
}

function select(update, chosen = true) {
  selection = { path: update && pathOf(update), name: update && nameOf(update), chosen, settled: false };
  return refreshDetail();
}

async function poll() {
  try {
    const summary = await request("v1/summary");
    alpha = summary.alpha;
    byId("status").textContent = `Live. An unmarked text is flagged with a chance of at most ${alpha.toExponential()}.`;
    byId("status").className = "";
    showTraffic(summary.traffic);
    showList(byId("streams"), summary.streams, streamCells);
    showList(byId("alerts"), summary.alerts, alertCells);
    const newest = summary.alerts[0]?.update;
    const free = !selection.chosen && (selection.path === null || selection.settled);
    await (free && newest && pathOf(newest) !== selection.path ? select(newest, false) : refreshDetail());
  } catch (error) {
    byId("status").textContent = `Not connected: ${error.message}`;
    byId("status").className = "down";
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

function onSubmit(id, act) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("login", () => sessionStorage.setItem("token", (token = byId("token").value.trim())));
onSubmit("find", () => select({ id: byId("find-id").value }));
onSubmit("paste", async () => {
  const text = byId("paste-text").value.toWellFormed();
  await select(null);
  try {
    showDetail("Your text", { ...(await request("v1/check", { method: "POST", body: JSON.stringify({ text }) })), text });
  } catch (error) {
    showDetail("Your text", null, error.message);
  }
  byId("detail").scrollIntoView({ block: "nearest" });
});
poll();
