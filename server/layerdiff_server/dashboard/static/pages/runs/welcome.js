// What a project with no runs shows.
import { shellWord } from "lib/format.js";
import { empty, snippet } from "parts/notices.js";

/** Only an admin is told of the file. It is "" if the server was given its token. */
function whereTheTokenIs(file) {
  const create = "`layerdiff token create NAME --scope ingest --scope read`";
  if (file == null) return `Recording needs a token. Ask an admin to make one with ${create}.`;
  const place = file
    ? `is in \`${file}\` on its machine`
    : "is the `LAYERDIFF_TOKEN` that it was started with";
  return `The server's token ${place}. For another machine or user, make one with ${create}.`;
}

export function welcome() {
  const { project, tokenFile } = document.body.dataset;
  const server = new URL(".", location.href).href.replace(/\/$/, "");
  const lines = [
    `export LAYERDIFF_SERVER=${shellWord(server)}`,
    `export LAYERDIFF_TOKEN=${tokenFile ? `$(cat ${shellWord(tokenFile)})` : "..."}`,
    project !== "default" && `export LAYERDIFF_PROJECT=${shellWord(project)}`,
    "LAYERDIFF_ENABLE=1 LAYERDIFF_RUN=base python your_script.py",
    "LAYERDIFF_ENABLE=1 LAYERDIFF_RUN=candidate python your_script.py",
    "layerdiff baseline set base",
  ];
  return empty(
    "No runs yet",
    "Record any PyTorch program, with no change to its code. Runs appear here as they start.",
    snippet(lines.filter(Boolean).join("\n")),
    whereTheTokenIs(tokenFile),
    "`layerdiff demo` records an example with a planted fault.",
  );
}
