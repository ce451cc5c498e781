package logtree

const (
	backlogBytes  = 512 << 10 // kept for each path: about 2,000 ordinary lines
	followerBytes = 2 << 20   // held for each follower
	recordBytes   = 80        // what a record costs beside its message
)

// A queue holds the newest records that fit in a budget of memory.
type queue struct {
	records []Entry
	bytes   int
}

// push adds r and returns how many old records made way for it.
func (q *queue) push(r Entry, budget int) (dropped int) {
	q.records = append(q.records, r)
	q.bytes += recordBytes + len(r.Message)
	for ; q.bytes > budget; dropped++ {
		q.pop()
	}
	return dropped
}

func (q *queue) pop() Entry {
	r := q.records[0]
	q.records[0] = Entry{} // frees the message now; append frees the slot later
	q.records = q.records[1:]
	q.bytes -= recordBytes + len(r.Message)
	return r
}
