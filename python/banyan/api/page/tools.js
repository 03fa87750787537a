// The text of the tools box, as OpenAI's tools. Slips that a server would pass on to the model are faults here.

const TYPES = ["string", "number", "integer", "boolean", "object", "array", "null"];
const FUNCTION_KEYS = ["type", "name", "description", "parameters", "strict"];

const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** The schemas directly inside one, each with the name that a fault calls it by. */
function innerSchemas(schema, path) {
  const named = ["properties", "$defs", "definitions"]
    .flatMap((keyword) => Object.entries(schema[keyword] ?? {}))
    .map(([name, inner]) => [inner, `${path}.${name}`]);
  const unnamed = ["items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"]
    .flatMap((keyword) => schema[keyword] ?? [])
    .map((inner) => [inner, path]);
  return [...named, ...unnamed];
}

function checkSchema(schema, path) {
  if (typeof schema === "boolean") return;
  if (!isObject(schema)) throw new Error(`${path} must be a schema, such as { "type": "string" }.`);
  for (const type of [schema.type ?? []].flat()) {
    if (!TYPES.includes(type)) {
      throw new Error(`${path} has the type ${JSON.stringify(type)}. It may be ${TYPES.join(", ")}.`);
    }
  }
  const required = schema.required ?? [];
  if (!Array.isArray(required)) throw new Error(`${path} must give "required" a list of names.`);
  const missing = required.find((name) => schema.properties && !Object.hasOwn(schema.properties, name));
  if (missing) throw new Error(`${path} requires ${JSON.stringify(missing)}, which is not among its properties.`);
  for (const [inner, innerPath] of innerSchemas(schema, path)) checkSchema(inner, innerPath);
}

function checkFunction(tool, index) {
  if (typeof tool?.name !== "string" || !tool.name) throw new Error(`Tool ${index + 1} needs a "name".`);
  const unknown = Object.keys(tool).find((key) => !FUNCTION_KEYS.includes(key));
  if (unknown) {
    throw new Error(`${tool.name} has "${unknown}", which is not read. A tool has "name", "description" and "parameters".`);
  }
  checkSchema(tool.parameters ?? {}, tool.name);
}

/** A bare function is wrapped. */
export function parseTools(text) {
  if (!text.trim()) return [];
  let entries;
  try {
    entries = JSON.parse(text);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  if (!Array.isArray(entries)) throw new Error("The tools must be a JSON list.");
  const functions = entries.map((entry) => entry?.function ?? entry);
  functions.forEach(checkFunction);
  return functions.map(({ type, ...tool }) => ({ type: "function", function: tool }));
}
