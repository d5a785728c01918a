// The page's entry point: it renders the view that the URL names, or the sign-in form.

import {isAuthenticationError} from "./api.js";
import {createPoller} from "./components/poller.js";
import {createElement} from "./dom.js";
import {createSession, deleteSession, extractTokenFromUrl} from "./session.js";
import {readParameters} from "./url.js";
import {render} from "./vendor/preact.js";
import {renderAgentView} from "./views/agent.js";
import {renderHeader} from "./views/header.js";
import {renderHealthView} from "./views/health.js";
import {renderLearningView} from "./views/learning.js";
import {renderRequestView} from "./views/request.js";
import {renderSignInForm} from "./views/sign-in.js";

const HEALTH_TIMEOUT_MS = 8000;
const VIEWS = [
  {name: "health", label: "Health", render: (parameters, health) => renderHealthView(health)},
  {name: "learning", label: "Learning", render: renderLearningView},
  {name: "request", label: "Requests", render: renderRequestView},
  {name: "agent", label: "Agents", render: renderAgentView},
];

// Incrementing this discards all loaded data.
let sessionNumber = 0;
let signInError = null;

function renderPage() {
  const parameters = readParameters();
  const currentView = VIEWS.find(({name}) => name === parameters.view) ?? VIEWS[0];
  document.title = `${currentView.label} · pathrank`;
  const page = createPoller({route: "health", key: sessionNumber, timeoutMs: HEALTH_TIMEOUT_MS}, health => {
    if (isAuthenticationError(health.error)) return renderSignInForm(signInError, signIn);
    return [
      renderHeader({views: VIEWS, currentView, health, onSignOut: signOut}),
      createElement("main", {key: currentView.name}, currentView.render(parameters, health)),
    ];
  });
  render(page, document.getElementById("app"));
}

async function signIn(token) {
  try {
    await createSession(token);
    signInError = null;
    sessionNumber++;
  } catch (error) {
    signInError = error;
  }
  renderPage();
}

async function signOut() {
  // If the worker is unreachable the session remains, and the header reports the outage.
  await deleteSession().catch(() => {});
  sessionNumber++;
  renderPage();
}

function handleNavigation() {
  const token = extractTokenFromUrl();
  if (token != null) {
    signIn(token);
    return;
  }
  renderPage();
  // The fields' default values come from the URL, so this discards edits that were not submitted.
  for (const form of document.forms) form.reset();
}

addEventListener("hashchange", handleNavigation);
handleNavigation();
