package dns

import (
	"math/rand/v2"
	"slices"

	"github.com/miekg/dns"
)

// An editor changes each reply on its way out.
type editor struct {
	dns.ResponseWriter
	edit func(*dns.Msg)
}

func (e editor) WriteMsg(reply *dns.Msg) error {
	e.edit(reply)
	return e.ResponseWriter.WriteMsg(reply)
}

// shuffle spreads the clients that take a name's first address over all of them. Aliases keep their places.
func shuffle(reply *dns.Msg) {
	var places []int
	for i, record := range reply.Answer {
		if kind := record.Header().Rrtype; kind == dns.TypeA || kind == dns.TypeAAAA || kind == dns.TypeMX {
			places = append(places, i)
		}
	}
	answer := slices.Clone(reply.Answer) // The cache may hold this one.
	rand.Shuffle(len(places), func(i, j int) { answer[places[i]], answer[places[j]] = answer[places[j]], answer[places[i]] })
	reply.Answer = answer
}

// capTTL comes before the cache, whose own limit can be set only from a Corefile.
func capTTL(reply *dns.Msg) {
	for _, record := range slices.Concat(reply.Answer, reply.Ns, reply.Extra) {
		if header := record.Header(); header.Rrtype != dns.TypeOPT { // There the field holds flags.
			header.Ttl = min(header.Ttl, ttl)
		}
	}
}
