// "Which is frozen?": reveal the answer after a guess, and keep the score in this browser tab.

const SCORE_KEY = "randombody-blind-test";
const score = { right: 0, rounds: 0 };

/** Call `callback` with sessionStorage, which a browser may deny to an embedded page. */
function accessStorage(callback) {
  try {
    callback(sessionStorage);
  } catch {
    // The score then lasts until the page is reloaded.
  }
}

function showScore(panel, verdict = "") {
  const total = score.rounds ? `Your score: ${score.right} of ${score.rounds}.` : "";
  panel.querySelector("[data-blind-score]").textContent = `${verdict} ${total}`.trim();
}

accessStorage((storage) => Object.assign(score, JSON.parse(storage.getItem(SCORE_KEY))));

document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-guess]")) return;
  const round = target.closest("[data-blind-round]");
  const isCorrect = target.dataset.guess === "random";
  score.rounds += 1;
  score.right += Number(isCorrect);
  accessStorage((storage) => storage.setItem(SCORE_KEY, JSON.stringify(score)));
  for (const button of round.querySelectorAll("[data-guess]")) button.hidden = true;
  for (const label of round.querySelectorAll(".revealed")) label.hidden = false;
  const panel = round.closest("request-panel");
  showScore(panel, isCorrect ? "✓ Right." : "✗ Wrong.");
  panel.querySelector("button[name=blind]").focus({ preventScroll: true });
  panel.querySelector(".blind-controls").scrollIntoView({ block: "nearest" });
});

document.addEventListener("slotfill", ({ target }) => {
  if (target.querySelector("[data-blind-round]")) showScore(target.closest("request-panel"));
});
