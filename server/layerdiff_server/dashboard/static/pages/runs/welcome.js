// What a project with no runs shows.
import { shellWord } from "../../lib/format.js";
import { empty, snippet } from "../../parts/notices.js";

export function welcome() {
  const { project } = document.body.dataset;
  const server = new URL(".", location).href.replace(/\/$/, "");
  const lines = [
    `export LAYERDIFF_SERVER=${shellWord(server)}`,
    "ownStore" in document.body.dataset && "export LAYERDIFF_TOKEN=...  # the server's token",
    project !== "default" && `export LAYERDIFF_PROJECT=${shellWord(project)}`,
    "LAYERDIFF_ENABLE=1 LAYERDIFF_RUN=base python your_script.py",
    "LAYERDIFF_ENABLE=1 LAYERDIFF_RUN=candidate python your_script.py",
    "layerdiff baseline set base",
  ];
  return empty(
    "No runs yet",
    "Record any PyTorch program, with no change to its code. Runs appear here as they start.",
    snippet(lines.filter(Boolean).join("\n")),
    "On another machine, or as another user, also set `LAYERDIFF_TOKEN` to the server's token.",
    "`layerdiff demo` records an example with a planted fault.",
  );
}
