// Drives AG-UI's own HttpAgent. Each line of input is one run, and gets one line of output.
const { HttpAgent } = require("@ag-ui/client");
const readline = require("node:readline");

const agent = new HttpAgent({ url: process.argv[2], threadId: "a" });
let warnings = [];
console.warn = console.error = (...parts) => warnings.push(parts.join(" "));

async function run({ add = [], messages, state, stopAt, ...parameters }) {
  const events = [];
  warnings = [];
  if (messages) agent.setMessages(messages);
  if (state) agent.setState(state);
  agent.addMessages(add);
  const onEvent = ({ event }) => void events.push(event);
  const onMessagesChanged = ({ messages }) => {
    if (stopAt && messages.at(-1).content === stopAt) agent.abortRun();
  };
  await agent.runAgent(parameters, { onEvent, onMessagesChanged }).catch(console.error);
  return { messages: agent.messages, state: agent.state, events, warnings };
}

(async () => {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    console.log(JSON.stringify(await run(JSON.parse(line))));
  }
})();
