// The numbers that analysis hooks returned.
import * as address from "lib/address.js";
import * as api from "lib/api.js";
import { el, fill } from "lib/dom.js";
import { moduleName } from "lib/format.js";
import { besideMenu, drawCurves } from "pages/run/curves.js";
import { card } from "parts/cards.js";
import { select } from "parts/controls.js";
import { empty, errorSlot } from "parts/notices.js";

const PARAMETERS = ["name", "module", "beside"];

export function metricsTab(run) {
  const errors = errorSlot();
  const [toolbar, moduleMenu, byModule, byStep] = [
    el(".toolbar"),
    el(".group"),
    el(".chart.tall"),
    el(".chart.tall"),
  ];
  const charts = el(
    ".halves",
    card(["By module", el("span.aside", "mean over steps; click a module")], byModule),
    card(["By step", moduleMenu], byStep),
  );
  const content = el(".slot");
  const load = api.latestOnly(() =>
    api.get("views/metrics", { run, ...address.pick(...PARAMETERS) }),
  );
  let beside;

  async function refresh() {
    beside ??= await besideMenu(run);
    const view = await load();
    if (!view) return;
    if (!view.names.length) return void fill(content, el("section.card", noMetrics()));
    if (!charts.isConnected) fill(content, toolbar, charts);
    fill(
      toolbar,
      select(
        "name",
        "Metric",
        view.names.map((name) => [name, name]),
        { module: null },
      ),
      beside(),
    );
    if (view.modules.length)
      fill(
        moduleMenu,
        select(
          "module",
          "Module",
          view.modules.map((m) => [m, moduleName(m)]),
        ),
      );

    const modules = [...new Set(view.by_module.flatMap((curve) => curve.x))];
    const placed = view.by_module.map((curve) => ({
      ...curve,
      x: curve.x.map((m) => modules.indexOf(m)),
    }));
    await drawCurves(byModule, placed, {
      x: { title: "modules, in the order they reported" },
      y: { title: view.name },
      xName: (place) => moduleName(modules[place]),
      onClick: ({ x }) => address.set({ module: modules[x] }),
    });
    await drawCurves(byStep, view.by_step, { x: { title: "step" }, y: { title: view.name } });
  }
  address.watch(PARAMETERS, () => beside && refresh().then(() => errors.show(null), errors.show));
  return { node: el(".slot", errors.node, content), refresh };
}

function noMetrics() {
  return empty(
    "No custom metrics",
    "Numbers that a hook given to `layerdiff.add_analysis_hook` returns are plotted here, by module and step.",
  );
}
