// The Live panel and the status light, from /metrics and /ready.

import { Chart } from "./chart.js";
import { byId } from "./dom.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 4000;
const PATIENCE_SECONDS = 10;
const RATE_SCRAPES = 3; // that a rate looks back over

// `read` gets the sums of the newest scrape, how much each has `grown` since the one before, and its `rate` a second.
const meanMs = (name) => ({ grown }) => [(1000 * grown(`${name}_sum`)) / grown(`${name}_count`)];
const REUSE = ["resident_tokens_total", "restored_tokens_total", "recomputed_tokens_total"];
const CHARTS = [
  ["Throughput", ["tokens/s"], 10, ({ rate }) => [rate("generation_tokens_total")]],
  ["Time to first token", ["ms"], 10, meanMs("time_to_first_token_seconds")],
  ["Time between tokens", ["ms"], 1, meanMs("inter_token_latency_seconds")],
  ["Requests", ["running", "waiting"], 5, ({ now }) => [now.num_running_reqs, now.num_queue_reqs]],
  ["KV in use", ["%"], 1, ({ now }) => [100 * now.token_usage]],
  ["Prefix cache hits", ["%"], 100, ({ now }) => [100 * now.cache_hit_rate]],
  ["Earlier tokens, a second", ["device", "host", "recomputed"], 10, ({ rate }) => REUSE.map(rate)],
].map(([title, units, leastTop, read]) => ({ chart: new Chart(title, units, leastTop), read }));

/** Each metric, summed over its labels. */
function parse(text) {
  const sums = { time: performance.now() / 1000 };
  for (const line of text.split("\n")) {
    const name = /^(?:sglang:|banyan:)?([\w:]+)/.exec(line)?.[1];
    if (name) sums[name] = (sums[name] ?? 0) + Number(line.slice(line.lastIndexOf(" ")));
  }
  return sums;
}

let scrapes = []; // the last few, of one process

function plot(now) {
  const previous = scrapes.at(-1);
  if (previous && now.process_start_time_seconds !== previous.process_start_time_seconds) {
    // Behind a balancer the charts stay with one replica, for as long as it answers.
    if (now.time - previous.time < PATIENCE_SECONDS) return;
    scrapes = [];
  }
  const grown = (name) => now[name] - scrapes.at(-1)?.[name];
  const rate = (name) => (now[name] - scrapes[0]?.[name]) / (now.time - scrapes[0]?.time);
  for (const { chart, read } of CHARTS) chart.add(now.time, read({ now, grown, rate }));
  byId("live").classList.remove("stale");
  scrapes = [...scrapes, now].slice(-RATE_SCRAPES);
}

function pause() {
  for (const { chart } of CHARTS) chart.pause(performance.now() / 1000);
  byId("live").classList.add("stale");
  scrapes = [];
}

async function poll(onReady) {
  const get = (path) => fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const light = byId("status");
  try {
    const [ready, metrics] = await Promise.all([get("ready"), get("metrics")]);
    if (metrics.ok) plot(parse(await metrics.text()));
    else pause();
    if (ready.ok && light.className !== "up") onReady();
    light.className = ready.ok ? "up" : "waiting";
    light.textContent = ready.ok ? "Ready" : (await ready.json()).error.message.replace(/\.$/, "");
  } catch {
    pause();
    Object.assign(light, { className: "down", textContent: "Unreachable" });
  }
}

/** `onReady` is called each time that the server becomes ready. */
export async function startLive(onReady) {
  byId("charts").append(...CHARTS.map(({ chart }) => chart.node));
  for (;;) {
    if (!document.hidden) await poll(onReady);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}
