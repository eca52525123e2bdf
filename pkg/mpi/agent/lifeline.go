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
	exited  messageKind = "exited"  // from a worker: one of its ranks has failed, with this Exit
	leaving messageKind = "leaving" // from a worker: it has to stop, for this Cause
)

type message struct {
	Kind   messageKind  `json:"kind"`
	Roster *roster      `json:"roster,omitempty"`
	Exit   *programExit `json:"exit,omitempty"`
	Cause  string       `json:"cause,omitempty"`
}

// lifeline is a connection that notices when its other end is gone, even if that took its node along.
type lifeline struct {
	conn    io.ReadWriteCloser
	sending sync.Mutex
	inbox   chan message  // every message but beats
	broken  chan struct{} // closed after the last message has been taken from inbox
	err     error         // why; valid once broken is closed
}

func newLifeline(conn io.ReadWriteCloser) *lifeline {
	l := &lifeline{conn: conn, inbox: make(chan message), broken: make(chan struct{})}
	go l.receive()
	go func() {
		for beats := time.Tick(maxSilence / 10); ; {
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

func (l *lifeline) receive() {
	defer close(l.broken)
	defer l.conn.Close()
	decoder := json.NewDecoder(l.conn)
	for {
		var m message
		watchdog := time.AfterFunc(maxSilence, func() { l.conn.Close() })
		err := decoder.Decode(&m)
		switch inTime := watchdog.Stop(); {
		case !inTime:
			l.err = fmt.Errorf("nothing was heard from it for %s", maxSilence)
			return
		case err != nil:
			l.err = errors.New("its connection closed")
			return
		case m.Kind != beat:
			l.inbox <- m
		}
	}
}

// hangUp closes the connection, and drops what is still to be read.
func (l *lifeline) hangUp() {
	l.conn.Close()
	for {
		select {
		case <-l.inbox:
		case <-l.broken:
			return
		}
	}
}

// send reports no error: a connection that fails shows as broken.
func (l *lifeline) send(m message) {
	l.sending.Lock()
	defer l.sending.Unlock()
	_ = json.NewEncoder(l.conn).Encode(m)
}
