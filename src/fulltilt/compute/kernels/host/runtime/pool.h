// The threads that help a launch. They sleep between launches.
#pragma once

#include <pthread.h>
#include <signal.h>

namespace fulltilt {

class Pool {
 public:
  static Pool& instance() {
    // A forked child has none of the threads, and perhaps a locked mutex, so it starts afresh.
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);
    return *pool;
  }

  // Has up to `helpers` threads call `work`. False if they are busy with another launch.
  bool start(unsigned helpers, void (*work)(void*), void* job) {
    pthread_mutex_lock(&mutex_);
    const bool is_free = job_ == nullptr;
    if (is_free) {
      while (threads_ < helpers && add_thread()) ++threads_;
      work_ = work;
      job_ = job;
      wanted_ = helpers;
    }
    pthread_mutex_unlock(&mutex_);
    if (is_free) pthread_cond_broadcast(&started_);
    return is_free;
  }

  // Waits for the helpers that have begun, and calls off the others.
  void finish() {
    pthread_mutex_lock(&mutex_);
    wanted_ = 0;
    while (working_ > 0) pthread_cond_wait(&finished_, &mutex_);
    job_ = nullptr;
    pthread_mutex_unlock(&mutex_);
  }

 private:
  bool add_thread() {
    sigset_t all, before;  // signals are for Python's threads
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool added = pthread_create(&thread, nullptr, serve, this) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (added) pthread_detach(thread);
    return added;
  }

  static void* serve(void* self) {
    Pool& pool = *static_cast<Pool*>(self);
    pthread_mutex_lock(&pool.mutex_);
    for (;;) {
      while (pool.wanted_ == 0) pthread_cond_wait(&pool.started_, &pool.mutex_);
      --pool.wanted_;
      ++pool.working_;
      pthread_mutex_unlock(&pool.mutex_);
      pool.work_(pool.job_);
      pthread_mutex_lock(&pool.mutex_);
      if (--pool.working_ == 0) pthread_cond_signal(&pool.finished_);
    }
  }

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t started_ = PTHREAD_COND_INITIALIZER, finished_ = PTHREAD_COND_INITIALIZER;
  unsigned threads_ = 0, wanted_ = 0, working_ = 0;
  void (*work_)(void*) = nullptr;
  void* job_ = nullptr;
};

}  // namespace fulltilt
