// Package history judges what the curators' clients saw of one node's labels.
//
// Each write sets one label to a value that no other write has, and each answer holds all the
// labels. So any value that is seen names the write that made it.
package history

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/anishathalye/porcupine"
)

// checkTimeout is for a search that has run away. A sound history takes well under a second.
const checkTimeout = time.Minute

// Labels is the state. An empty string is a label that was never set.
type Labels [3]string

// Call is a write, or with no Value a read.
type Call struct {
	Client int
	Key    int
	Value  string
	// Began and Ended count from the start of the run.
	Began, Ended time.Duration
	// Failed means that there was no answer, so a write may still take effect, at any later time.
	Failed bool
	Answer Labels
}

// Linearizable returns an error unless the calls could have happened one at a time, each between
// its beginning and its end. It then draws, as a web page, how far it got.
func Linearizable(calls []Call, page io.Writer) error {
	model := porcupine.Model{
		Init: func() any { return Labels{} },
		Step: func(state, input, _ any) (bool, any) {
			labels, call := state.(Labels), input.(Call)
			if call.Value != "" {
				labels[call.Key] = call.Value
			}
			return call.Failed || labels == call.Answer, labels
		},
		DescribeOperation: func(input, _ any) string { return fmt.Sprintf("%+v", input) },
	}
	result, info := porcupine.CheckOperationsVerbose(model, operations(calls), checkTimeout)
	if result == porcupine.Ok {
		return nil
	}
	verdict := errors.New("the history is not linearizable")
	if result == porcupine.Unknown {
		verdict = fmt.Errorf("no order for the history was found in %s", checkTimeout)
	}
	return errors.Join(verdict, porcupine.Visualize(model, info, page))
}

// operations bounds the failed writes, which would otherwise each double the search. One whose
// value was seen had taken effect by then, and one whose value never was explains nothing.
func operations(calls []Call) (all []porcupine.Operation) {
	firstSeen := map[string]time.Duration{}
	for _, call := range calls {
		for _, value := range call.Answer {
			if earlier, seen := firstSeen[value]; value != "" && (!seen || call.Ended < earlier) {
				firstSeen[value] = call.Ended
			}
		}
	}
	for _, call := range calls {
		end, counts := call.Ended, true
		if call.Failed {
			end, counts = firstSeen[call.Value]
		}
		if counts {
			all = append(all, porcupine.Operation{ClientId: call.Client, Input: call, Call: int64(call.Began), Return: int64(max(end, call.Began))})
		}
	}
	return all
}
