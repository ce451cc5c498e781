package support

import "testing"

func TestScrub(t *testing.T) {
	s := newScrubber()
	s.hide([]string{"swordfish", "swordfish-and-chips", `say "friend"`, "first line\nsecond line\n", "true"})
	for text, want := range map[string]string{
		"a\n-----BEGIN EC PRIVATE KEY-----\nMHcC\n-----END EC PRIVATE KEY-----\nb\n":   "a\n(hidden)\nb\n",
		"cut short: -----BEGIN PRIVATE KEY-----\\nMHcC\nnext":                          "cut short: (hidden)\nnext",
		"join metroticket1_abc234, METROINVITE1_ABC or AGE-SECRET-KEY-PQ-1QQ":          "join (hidden), (hidden) or (hidden)",
		"as eyJhbGc.eyJzdWI.c2ln-_ now":                                                "as (hidden) now",
		"via http://user:p@ss@proxy.test:3128/a@b":                                     "via http://(hidden)@proxy.test:3128/a@b",
		"sent Bearer 0123456789abcdef twice":                                           "sent Bearer (hidden) twice",
		"header Authorization: Digest abc":                                             "header Authorization: (hidden)",
		`config="{\"password\":\"two words\"}"` + "\nnext":                             `config="{\"password\":(hidden)` + "\nnext",
		`"PreStop hook failed" err="command 'leave' exited with 1: hunter2"`:           `"PreStop hook failed" err="command (hidden)`,
		`event="&Event{Reason:Unhealthy,Message:probe failed: hunter2,Count:1,}"`:      `event="&Event{Reason:Unhealthy,Message:(hidden)`,
		"worker.kubelet: err=<\nworker.kubelet: \thunter2\nworker.kubelet:  > pod=web": "worker.kubelet: err=<\nworker.kubelet: \t(hidden)\nworker.kubelet:  > pod=web",
		`failed cmd=["mysql","-phunter2"]`:                                             "failed cmd=(hidden)",
		`--client-secret=abc --api-key="a \" b" {"token": "c"} --v=2`:                  `--client-secret=(hidden) --api-key=(hidden) {"token": (hidden)} --v=2`,
		`swordfish-and-chips, swordfish, "say \"friend\"", second line`:                `(hidden), (hidden), "(hidden)", (hidden)`,
	} {
		if got := s.text(text); got != want {
			t.Errorf("%q\n became %q\n    not %q", text, got, want)
		}
	}
	for _, text := range []string{
		`failed to fetch token: connection refused key="default/web" ready=true`,
		"pulling https://registry.test/v2/app@sha256:0123 with basic auth",
		"-----BEGIN CERTIFICATE-----",
	} {
		if got := s.text(text); got != text {
			t.Errorf("%q became %q", text, got)
		}
	}
}
