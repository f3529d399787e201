// One module of a comparison.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { moduleName } from "lib/format.js";
import { shortcut } from "lib/keys.js";
import { title } from "pages/compare/board.js";
import { CARRIED, followComparison, KEPT, pair } from "pages/compare/follow.js";
import { createElements } from "pages/module/elements.js";
import { createSeries } from "pages/module/series.js";
import { metricsCard, neighboursCard } from "pages/module/summary.js";
import { badge } from "parts/badges.js";
import { frame, setTitle } from "parts/frame.js";
import { prose } from "parts/notices.js";

const module = address.get("module");
const view = (name, query) => api.get(`views/module/${name}`, { ...pair(), module, ...query });
const moduleAddress = (other) =>
  address.link("module", {
    ...pair(),
    module: other,
    ...address.pick("at", ...KEPT, ...Object.values(CARRIED)),
  });

const main = frame();
const [heading, blame, metrics, flow] = [
  el("header.page-head"),
  el(".slot"),
  el(".slot"),
  el(".slot"),
];
const series = createSeries((query) => view("series", query));
const elements = createElements(module, (query) => view("elements", query));
const body = el(
  ".slot",
  blame,
  el(".columns", el(".pile", series.charts, flow), el("aside", series.token, metrics)),
  elements.node,
);
let showHeader = null;
address.watch(["at", ...KEPT], () => showHeader?.());
setTitle(moduleName(module));
main.append(heading, followComparison({ onResult }));

async function onResult({ report, facets }) {
  const index = report.layers.findIndex((layer) => layer.module === module);
  const culprit = report.culprits.find((each) => each.module === module);
  const layer = report.layers[index];
  showHeader = () => fill(heading, header(report, index, culprit));
  showHeader();
  const neighbours = await view("neighbours"); // also says so if there is no such module
  if (!body.isConnected) main.append(body);
  fill(blame, culprit && el("p.notice.bad", prose(culprit.explanation)));
  fill(metrics, layer && metricsCard(layer));
  fill(flow, neighboursCard(report, module, neighbours, moduleAddress));
  await series.show(layer, facets);
  await elements.refresh();
}

function header(report, index, culprit) {
  const { layers } = report;
  function step(text, key, layer) {
    if (!layer) return null;
    const href = moduleAddress(layer.module);
    shortcut(key, `${text} module`, () => location.assign(href));
    return el("a.button", { href, title: moduleName(layer.module) }, text);
  }
  const zoom = Object.entries(CARRIED).map(([own, carried]) => [own, address.all(carried)]);
  const back = address.link("compare", {
    ...pair(),
    ...address.pick(...KEPT),
    ...Object.fromEntries(zoom),
  });
  return [
    el("a", { href: back }, "← ", el("bdi", title(report))),
    el("h1", el("code", moduleName(module))),
    el("span.muted", layers[index]?.cls),
    culprit && badge("Culprit", "bad"),
    el("span.spacer"),
    step("Previous", "[", layers[index - 1]),
    step("Next", "]", layers[index + 1]),
  ];
}
