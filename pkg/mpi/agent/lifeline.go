package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"
)

// maxSilence is how long the other end may say nothing before its node counts as lost.
const maxSilence = 90 * time.Second

type messageKind string

const (
	beat    messageKind = "beat"    // either way
	join    messageKind = "join"    // to a worker: take this Roster, then ack
	ping    messageKind = "ping"    // to a worker: ack
	end     messageKind = "end"     // to a worker: exit, and fail if there is a Cause
	ack     messageKind = "ack"     // from a worker
	leaving messageKind = "leaving" // from a worker: it has to stop, for this Cause
)

type message struct {
	Kind   messageKind `json:"kind"`
	Roster *roster     `json:"roster,omitempty"`
	Cause  string      `json:"cause,omitempty"`
}

// lifeline is a connection that notices when its other end is gone, even if that took its node along.
type lifeline struct {
	conn    io.ReadWriteCloser
	sending sync.Mutex
	inbox   chan message  // every message but beats
	broken  chan struct{} // closed after the last message has been taken from inbox
	err     error         // why; valid once broken is closed
}

func newLifeline(conn io.ReadWriteCloser, silence time.Duration) *lifeline {
	l := &lifeline{conn: conn, inbox: make(chan message), broken: make(chan struct{})}
	go l.receive(silence)
	go func() {
		for beats := time.Tick(silence / 10); ; {
			select {
			case <-beats:
				l.send(message{Kind: beat})
			case <-l.broken:
				return
			}
		}
	}()
	return l
}

func (l *lifeline) receive(silence time.Duration) {
	defer close(l.broken)
	defer l.conn.Close()
	decoder := json.NewDecoder(l.conn)
	for {
		var m message
		watchdog := time.AfterFunc(silence, func() { l.conn.Close() })
		err := decoder.Decode(&m)
		switch inTime := watchdog.Stop(); {
		case !inTime:
			l.err = fmt.Errorf("nothing was heard from it for %s", silence)
			return
		case err != nil:
			l.err = errors.New("its connection closed")
			return
		case m.Kind != beat:
			l.inbox <- m
		}
	}
}

// send reports no error: a connection that fails shows as broken.
func (l *lifeline) send(m message) {
	l.sending.Lock()
	defer l.sending.Unlock()
	_ = json.NewEncoder(l.conn).Encode(m)
}
